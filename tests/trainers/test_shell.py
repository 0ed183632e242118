"""Scripts are read as Bash would run them, and never run."""

import contextlib
import random
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.trainers.settings import ANY_COUNT, is_unknown, shown
from meshlens.trainers.shell import read_script

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="Bash is the reference")


def in_bash(script, folder, unless=b"\0"):
    """Returns the arguments of each run of the program `train`, unless Bash complains with the given word."""
    program = folder / "train"
    if not program.exists():
        program.write_text("#!/bin/sh\nfor word; do printf '%s\\037' \"$word\"; done >>$LOG\nprintf '\\036' >>$LOG\n")
        program.chmod(0o755)
    (log := folder / "log").write_text("")
    environment = {"PATH": f"{folder}:/usr/bin:/bin", "LOG": str(log)}
    ran = subprocess.run(["bash", "-c", script], cwd=folder, env=environment, capture_output=True, input=b"")
    return [] if unless in ran.stderr else [run.split("\x1f")[:-1] for run in log.read_text().split("\x1e")[:-1]]


def on_paper(script, folder=None):
    commands = read_script(script, folder).commands
    return [command.words[1:] for command in commands if command.words[0] == "train" and not command.guards]


SCRIPTS = [
    "TP=4; train --tp $((TP * 2)) --dp $(( 64 / ($TP*2) )) $((-7 / 2)) $((-7 % 2)) $((TP > 2 && TP != 5))",
    "A=(--a 1 # why\n  --b '2 3'\n  # --c\n)\nA+=(--d)\ntrain \"${A[@]}\" ${A[1]} ${A[@]}",
    'A="--a 1 \\\n  --b 2"\nA="$A --c"\nA+=" --d"\ntrain $A "$A" \\\n  --e=${A:+yes} ""',
    "X=${X:-4}; Y=${1:-'a b'}; : ${Z:=7}; E=; train $X $Y $Z ${E:-empty} ${E-kept}",
    'D=fp8\nif [[ "$D" == "bf16" ]]; then A=1; elif [ $D = fp8 ] && [ 2 -gt 1 ]; then A=2; else A=3; fi\ntrain $A',
    'if [ -z "$UNSET" ]; then\n  if [ -n "$UNSET" ]; then A=1; else A=2; fi\nfi\ntrain $A',
    "S=13b\ncase $S in\n  7b) L=32;;\n  13*|14b)\n    L=40\n    ;;\n  *) L=0;;\nesac\ntrain $L",
    "A=1; [ $A = 2 ] && A=3; [ $A = 1 ] || A=4; [ $A = 1 ] && { B=5; }; export C=$A$B; cd . && train $C 2>&1 | cat",
    "cat >/dev/null <<EOF\ntrain 'not this\nEOF\ntrain \"a#b\" c\\ d '$A' # nor 'this",
    "C=\"train --layout 'Et|tL' --n 2\"; eval $C",
    "usage() {\n  echo 'train --help'\n}\nfunction other { :; }\ntrain 1",
    "TP=2; ((TP*=2)); let TP=TP+1 'PP = TP * 2'; ((PP++)); train $TP $PP",
    "TP=4; (TP=2; echo $TP); TP=3 echo hi; echo | TP=5; TP=6 & train $TP",
    "TP=2; unset TP; train ${TP:-4}; exit 0; train 8",
    "small() { N=1; }; large() { local M=$1; N=$((M * 2)); }; M=0; small; large 3; train $N $M",
    "for N in 1 2; do train $N; done; for ((i = 0; i < 3; i++)); do A+=x; done; train $A",
    'for ARGUMENT in "$@"; do export "$ARGUMENT"; done; while [ $# -gt 0 ]; do N=$1; done; train ${N:-1}',
    'N=2; A=$(cat <<EOF\n--n "$N"\n--m \\$N\nEOF\n)\nread -r -d "" B <<-"E"\n\t--k $N\n\tE\ntrain $A $B',
    "export A=1; B=2; bash -c 'train ${A:-0} ${B:-0}'; bash <<EOF\nB=3\ntrain $B \\$B\nEOF",
    "cat >job.sh <<EOF\ntrain \\$1 $((2 + 2))\nEOF\nbash job.sh 7; export A=1; export A=2 B=$A; train $B",
]


@needs_bash
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_command_has_the_words_that_bash_gives_it(script, tmp_path):
    assert on_paper(script) == in_bash(script, tmp_path) != []


class Scripts:
    """Draws scripts that mix shell that is followed with shell that is not."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def fill(self, *templates, depth=0):
        parts = self.pick(templates).split("§")
        holes = {"n": lambda: self.pick("ABC"), "v": self.value, "t": self.test, "s": lambda: self.block(depth + 1)}
        return parts[0] + "".join(holes[part[0]]() + part[1:] for part in parts[1:])

    def value(self):
        return self.fill(
            *("1", "2", "3", "8", "$§n", '"$§n"', "${§n:-§v}", "${§n-4}", "${§n:+5}", "${§n:=6}", '"${§n}0"', "''"),
            *("$((§n * 2))", "$((7 - §n))", "$((§n / 2 - 3))", "$((§n++))", "$((§n = 4))", "$((§n < 3 ? 1 : 2))"),
            *("$(echo §v)", "`echo 3`", "$(expr 1 + 1)", "${#§n}", "${§n%0}", "${§n[1]}", "$1", "010"),
        )

    def test(self):
        return self.fill(
            *('[ "$§n" = §v ]', '[ -z "$§n" ]', "[ -n $§n ]", "[ $§n -gt 2 ]", "[[ $§n == 1* ]]", "((§n > 2))"),
            *("[[ $§n -le 2 || -z $§n ]]", "[ -d / ]", "[ -d /none ]", "ls /none", "ls /", "! §t", "true", "false"),
            *("§t && §t", "§t || §t", "[[ $§n =~ ^(1|2)$ ]]", "test $§n != 2", "f"),
        )

    def block(self, depth):
        return "\n".join(self.statement(depth) for _ in range(self.pick([1, 1, 2])))

    def statement(self, depth):
        simple = (
            *("§n=§v", "§n=§v", "§n=§v §n=§v", "§n+=§v", "export §n=§v", "unset §n", "((§n*=2))", "let §n=§n+1"),
            *("§n=§v true", "§n=§v f §v", "f §v", "§n=(§v §v)", "§n+=(§v)", "§n[1]=§v", "declare §n=§v", "export §n"),
            *("read §n <<<5", "printf -v §n %s 7", "eval §n=§v", "echo 4 | read §n", "set -- §v §v", "shift"),
            *('§n="--x §v"', '§n="$§n --y"', "declare -i §n", "§t && §n=§v", "§t || §n=§v", "§t && exit", "IFS=0"),
        )
        nested = (
            *("if §t; then\n§s\nfi", "if §t; then\n§s\nelif §t; then\n§s\nelse\n§s\nfi", "( §s\n)", "{ §s\n}"),
            *("for §n in §v §v; do\n§s\ndone", "for i in 1 2 3; do\n§s\n§t && break\n§t && continue\n§s\ndone"),
            *("for i in $(seq 2); do\n§s\ndone", "for i in {1..2}; do\n§s\ndone", "{ §s\n} | cat"),
            *("case §v in\n1|2) §s\n;;\n3) §s\n;&\n*) §s\n;;\nesac", "for ((j$$=0; 0; )); do\n§s\ndone"),
        )
        return self.fill(*simple, *(nested * 2 if depth < 2 else ()), depth=depth)

    def script(self):
        function = self.fill("§n=§v", "local §n=§v; §n=§v", "[ -d / ] && return; §n=$1", "declare §n; §n=9; false")
        last = self.pick(['train "$A" "$B" "$C"'] * 3 + ["train $A $B $C", """bash -c 'train "${A-}" "${B-}"'"""])
        return f"f() {{ {function}; }}\nA=2 B=3\n{self.block(0)}\n{self.block(0)}\n{last}"


def check_generated(seeds, folder):
    """Returns the shares of Bash's words that were read, after checking that none was read wrongly."""
    known = total = 0
    for seed in seeds:
        script = Scripts(seed).script()
        # Bash abandons a line at an error in an expansion, so a broken script has no meaning to hold us to.
        for real in in_bash(script, folder, unless=b"error"):
            [read] = on_paper(script)
            total += len(real)
            for at, word in enumerate(read):
                if ANY_COUNT in word and script.endswith("$C"):
                    break
                assert is_unknown(word) or [word] == real[at : at + 1], script
                known += not is_unknown(word)
            else:
                assert len(read) == len(real), script
    return known / total


@needs_bash
def test_no_value_of_a_generated_script_differs_from_bashs(tmp_path):
    assert check_generated(range(150), tmp_path) > 0.4


@needs_bash
@pytest.mark.slow
def test_no_value_of_many_generated_scripts_differs_from_bashs(tmp_path):
    assert check_generated(range(1000, 2500), tmp_path) > 0.4


@pytest.mark.parametrize(
    ("script", "source"),
    [
        ("train $(touch ran)", "$(touch ran)"),
        ("N=`touch ran`; train $N", "`touch ran`"),
        ("train $((2 * $1))", "$((2 * $1))"),
        ("N=1; if [ $(touch ran) = 1 ]; then N=2; fi; train $N", "$N"),
        ("N=1; while read line; do N=$((N + 1)); done; train $N", "$N"),
        ("case $1 in a) N=1;; b) N=2;; esac; train $N", "$N"),
        ("N=1; source missing.sh; train $N", "$N (after source missing.sh)"),
        ('if [ "$FP8" = 1 ]; then A+=(--fp8-format hybrid); fi; train "${A[@]}"', "--fp8-format hybrid"),
    ],
)
def test_what_only_a_run_could_tell_is_unknown_and_nothing_runs(script, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = on_paper(script)[-1]
    assert all(map(is_unknown, words)) and shown(" ".join(words)) == source
    assert not list(tmp_path.iterdir())


def test_a_command_for_another_shell_is_read_with_what_submits_it():
    script = '#SBATCH --nodes=4\nCMD="train --n $SLURM_NNODES"\nsrun -l bash -c "$CMD"'
    [command] = read_script(script).commands
    assert (command.words, command.submitted_by) == (["train", "--n", "4"], ("srun", "-l", "bash", "-c"))


def test_scripts_beside_it_are_followed(tmp_path):
    (tmp_path / "sizes.sh").write_text("TP=4")
    (tmp_path / "base.sh").write_text("train $1 ${TP:-1} ${PP:-1}")
    script = 'source "$(dirname "$0")/sizes.sh"; PP=2 ./configs/base.sh $TP'
    assert on_paper(script, tmp_path) == [["4", "1", "2"]]


def test_an_error_exit_is_taken_as_a_guard_that_the_real_run_passes():
    [command] = read_script('N=2; if [ -z "$TOKEN" ]; then exit 1; fi; ls || { N=3; exit 2; }; train $N').commands[1:]
    assert (command.words, command.guards) == (["train", "2"], ("exit 1",))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("A=abcdefgh\n" + "A=$A$A\n" * 60, "expand to over"),
        ("A='eval $A'; eval $A", "nested too deeply"),
        ("f() { f; }; f", "nested too deeply"),
        ("echo " + "$(" * 5000, "nested too deeply"),
        ("A=1\ntrain 'x", "' on line 2 is never closed"),
        ("A=(1 2", "never closed"),
        ("if true; then\n  train", "Line 2 has nothing where Bash expects 'fi'"),
        ("declare -n A=B", "makes a reference"),
    ],
)
def test_bombs_and_broken_scripts_are_refused(script, message):
    with pytest.raises(InputError, match=message):
        read_script(script)


PIECES = [
    *"\n;&|()<>'\"`$\\{}=# A",
    *("$((", "${", "<<", "A=", "A=(", ":-", "[ ", "[[ ", " ]]", "if ", "then ", "fi", "case ", " in ", "esac"),
    *("for ", "while ", "do ", "done", "f()", "local ", "export ", "shift ", "break ", "set ", "read ", "eval "),
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
@settings(max_examples=300)
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert all(command.words for command in read_script(text).commands)
