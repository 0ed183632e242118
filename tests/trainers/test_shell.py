"""Scripts are read as Bash would run them, and never run."""

import contextlib
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.trainers.shell import is_unknown, read_script, shown

SCRIPTS = [
    "TP=4; train --tp $((TP * 2)) --dp $(( 64 / ($TP*2) ))",
    "A=(--a 1 # why\n  --b '2 3'\n  # --c\n)\nA+=(--d)\ntrain \"${A[@]}\" ${A[1]} ${A[@]}",
    'A="--a 1 \\\n  --b 2"\nA="$A --c"\nA+=" --d"\ntrain $A "$A" \\\n  --e=${A:+yes}',
    "X=${X:-4}; Y=${1:-'a b'}; : ${Z:=7}; E=; train $X $Y $Z ${E:-empty} ${E-kept}",
    'D=fp8\nif [[ "$D" == "bf16" ]]; then A=1; elif [ $D = fp8 ] && [ 2 -gt 1 ]; then A=2; else A=3; fi\ntrain $A',
    'if [ -z "$UNSET" ]; then\n  if [ -n "$UNSET" ]; then A=1; else A=2; fi\nfi\ntrain $A',
    "S=13b\ncase $S in\n  7b) L=32;;\n  13b|14b)\n    L=40\n    ;;\n  *) L=0;;\nesac\ntrain $L",
    "A=1; [ $A = 2 ] && A=3; [ $A = 1 ] || A=4; [ $A = 1 ] && { B=5; }; export C=$A$B; cd . && train $C 2>&1 | cat",
    "cat >/dev/null <<EOF\ntrain 'not this\nEOF\ntrain \"a#b\" c\\ d '$A' # nor 'this",
    "C=\"train --layout 'Et|tL' --n 2\"; eval $C",
    "usage() {\n  echo 'train --help'\n}\nfunction other { :; }\ntrain 1",
]


@pytest.mark.skipif(not shutil.which("bash"), reason="Bash is the reference")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_command_has_the_words_that_bash_gives_it(script, tmp_path):
    printing = 'train() { printf "%s\\0" "$@"; }\n'
    ran = subprocess.run(["bash", "-c", printing + script], capture_output=True, text=True, cwd=tmp_path, env={})
    [words] = [command[1:] for command in read_script(script).commands if command[0] == "train"]
    assert words == ran.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("script", "source"),
    [
        ("train $(touch ran)", "$(touch ran)"),
        ("N=`touch ran`; train $N", "`touch ran`"),
        ("train $((2 * $1))", "$((2 * $1))"),
        ("N=1; if [ $(touch ran) = 1 ]; then N=2; fi; train $N", "$N"),
        ("for N in 1 2; do train $N; done", "$N"),
        ("small() { N=1; }; large() { N=2; }; small; train $N", "$N"),
        ("case $1 in a) N=1;; b) N=2;; esac; train $N", "$N"),
        ('if [ "$FP8" = 1 ]; then A+=(--fp8-format hybrid); fi; train "${A[@]}"', "--fp8-format hybrid"),
    ],
)
def test_what_only_a_run_could_tell_is_unknown_and_nothing_runs(script, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [word] = read_script(script).commands[-1][1:]
    assert is_unknown(word) and shown(word) == source
    assert not list(tmp_path.iterdir())


def test_a_command_for_another_shell_is_read_too():
    script = '#SBATCH --nodes=4\nCMD="train --n $SLURM_NNODES"\nsrun -l bash -c "$CMD"'
    assert read_script(script).commands == [["train", "--n", "4"]]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("A=abcdefgh\n" + "A=$A$A\n" * 60, "expand to over"),
        ("A='eval $A'; eval $A", "nested too deeply"),
        ("echo " + "$(" * 5000, "nested too deeply"),
        ("A=1\ntrain 'x", "' on line 2 is never closed"),
        ("A=(1 2", "never closed"),
    ],
)
def test_bombs_and_broken_scripts_are_refused(script, message):
    with pytest.raises(InputError, match=message):
        read_script(script)


PIECES = [
    *"\n;&|()<>'\"`$\\{}=# ",
    "$((",
    "${",
    "<<",
    "A",
    "A=",
    "A=(",
    "if ",
    "then ",
    "fi",
    "case ",
    " in ",
    "[ ",
    ":-",
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
@settings(max_examples=300)
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert all(word for command in read_script(text).commands for word in command)
