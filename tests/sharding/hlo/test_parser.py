import codecs
import gzip
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.sharding.hlo import files, load_text, parse_module, parser, read_module

TEXT = r"""HloModule jit_step, is_scheduled=true, input_output_alias={ {0}: (0, {}, may-alias) }, num_partitions=4

FileNames
1 "/home/zo\303\251/train.py"
2 "/venv/lib/python3.12/site-packages/flax/linen/linear.py"

FunctionNames
1 "step"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=0 end_column=9}
2 {file_name_id=1 function_name_id=1 line=21 end_line=21 column=0 end_column=9}
3 {file_name_id=2 function_name_id=1 line=300 end_line=300 column=0 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}
3 {file_location_id=3 parent_frame_id=3}

%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(f32[] %a, f32[] %b)
}

%fused (p: f32[8,8]) -> f32[8,8] {
  %p = f32[8,8]{1,0} parameter(0)
  ROOT %e = f32[8,8]{1,0} exponential(%p)
}

body {
  state = (s32[], f32[8,8]{1,0:T(8,128)(2,1)}) parameter(0)
  one = s32[] constant(1)
  next = s32[] add(state#0, one)
  gemm = (f32[8,8], /*index=1*/s8[64]) custom-call(f32[8,8]{1,0} state#1, /*index=1*/state#1),
    custom_call_target="__cublas$gemm", metadata={op_name="jit(step)/{\"a\": [1}/dot_general" stack_frame_id=3},
    backend_config={"gemm_backend_config":{
      "dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]
      }
    }}
  product = f32[8,8] get-tuple-element(gemm), index=0  // a comment, with a ( bracket
  start = f32[8,8] all-reduce-start(product), channel_id=1, replica_groups=mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}, use_global_device_ids=true, to_apply=add
  done = f32[8,8] all-reduce-done(start)
  ROOT result = (s32[], f32[8,8]) tuple(next, done)
} // body

%condition (state: (s32[], f32[8,8])) -> pred[] {
  %state.1 = (s32[], f32[8,8]) parameter(0)
  %five = s32[] constant(5)
  ROOT %less = pred[] compare(%state.1#0, %five), direction=LT
}, execution_thread="main"

ENTRY %main (x: f32[8,8]) -> (f32[8,8]) {
  %x = f32[8,8]{1,0} parameter(0), metadata={op_name="x"}
  %zero = s32[] constant(0)
  %fusion = f32[8,8]{1,0} fusion(%x), kind=kLoop, calls=%fused, metadata={source_file="old.py" source_line=3}
  %init = (s32[], f32[8,8]) tuple(%zero, %fusion)
  %loop = (s32[], f32[8,8]) while(%init), condition=%condition, body=%body
  ROOT %out = (f32[8,8]) tuple(%loop#1)
}
"""  # noqa: E501


def ledger(text):
    return read_module(parse_module(text)).ledger


def named(module, name):
    return next(instruction for instruction in module.instructions() if instruction.name == name)


def test_instructions_are_linked_both_ways():
    module = parse_module(TEXT)
    gemm, loop = named(module, "gemm"), named(module, "loop")
    assert [operand.opcode for operand in gemm.operands] == ["get-tuple-element"] * 2
    assert gemm.operands[0].attributes["index"] == "1"
    assert [user.name for user in gemm.users] == ["product"]
    assert (gemm.target, str(gemm.shape)) == ("__cublas$gemm", "(f32[8,8], s8[64])")
    assert [computation.name for computation in loop.called] == ["condition", "body"]
    assert gemm.parent.callers == [loop]
    assert named(module, "start").attributes["replica_groups"] == "mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}"
    assert gemm.op_name == 'jit(step)/{"a": [1}/dot_general'
    assert ledger(TEXT).flops("matmul") == 5 * 2 * 8**3


@pytest.mark.parametrize("excess", [0, 1])
def test_the_source_is_the_users_innermost_frame(excess):
    text = TEXT
    for frame in (1, 2, 3):
        text = text.replace(f"id={frame} parent_frame_id={frame}", f"id={frame} parent_frame_id={frame - 1 + excess}")
    module = parse_module(text)
    assert module.where(named(module, "gemm")) == "/home/zoé/train.py:21"
    assert module.where(named(module, "product")) == "/home/zoé/train.py:21"
    assert module.where(named(module, "fusion")) == "old.py:3"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        b"I0101 12:00:00 service.cc:1] Compiling HloModule jit_step for {4} devices\nwarning (\n" + TEXT.encode(),
        b"I0101 12:00:00 dump.cc:1] " + TEXT.encode() + b"I0101 12:00:01 done (in 1 s)\n",
        f"```\n{TEXT}```\n".encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("\n", " \t\n").encode(),
        TEXT.replace("\n", "\n\n").encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["crlf", "bom", "utf-16", "log", "prefix", "fence", "no newline", "trailing space", "blank lines", "gzip"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "step.hlo").write_bytes(saved)
    text, notes = load_text(tmp_path / "step.hlo")
    assert (ledger(text), notes) == (ledger(TEXT), ())


def nested_calls(depth, calls):
    text = "HloModule m\nc0 {\n ROOT p = f32[] parameter(0)\n}\n"
    for level in range(1, depth + 1):
        body = "".join(f" v{index + 1} = f32[] call(v{index}), to_apply=c{level - 1}\n" for index in range(calls))
        text += f"{'ENTRY ' * (level == depth)}c{level} {{\n v0 = f32[] parameter(0)\n{body}}}\n"
    return text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("\0\1\2", "is binary"),
        ("name,size\nllama,8\n", "no `HloModule` line"),
        ("module @jit_f {\n func.func public @main() { stablehlo.add } }", "StableHLO.*compile it first"),
        (TEXT[: TEXT.index("ENTRY")], "truncated: it has no ENTRY"),
        (TEXT[: TEXT.index("%init")], "truncated"),
        (TEXT.replace("tuple(%zero,", "tuple(%nought,"), "line 57 .* uses nought"),
        (TEXT.replace("calls=%fused", "calls=%main"), "calls main, which is not defined"),
        (TEXT.replace("%zero = s32[]", "%zero = q32[]"), "'q32' is not an element type"),
        (TEXT.replace("%zero = s32[]", "%zero = " + "(" * 5000 + "s32[]" + ")" * 5000), "limit of 64 levels"),
        (TEXT.replace("%zero = s32[]", f"%zero = s32[{10**12},{10**12}]"), "limit of .* elements"),
        (nested_calls(100, 1), "limit of 64 levels"),
        (nested_calls(40, 2), "limit of 2,000,000 instructions"),
        (TEXT.replace("num_partitions=4", f"num_partitions={10**9}"), "devices. The limit is"),
        (TEXT.replace("'a'=2", f"'a'={10**12}"), "devices. The limit is"),
        (TEXT.replace("num_partitions=4", "num_partitions=2"), "names device 3, of 2"),
        (TEXT.replace(", index=0", ", index=7"), "not consistent"),
    ],
    ids=lambda value: value if len(value) < 40 else "text",
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        ledger(text)


def test_nesting_up_to_the_limit_is_read():
    assert ledger(nested_calls(63, 1)).memory["arguments"] == 4


def test_a_module_cut_anywhere_is_refused():
    for end in range(0, TEXT.rindex("}"), 7):
        with pytest.raises(InputError):
            parse_module(TEXT[:end])


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_small_archive_of_countless_lines_is_refused_before_it_is_unpacked(tmp_path, line_end):
    megabyte = gzip.compress(line_end * 1_000_000)
    (tmp_path / "dump.gz").write_bytes(gzip.compress(b"HloModule m\n") + megabyte * 250)
    tracemalloc.start()
    with pytest.raises(InputError, match="limit of 4,000,000 lines"):
        load_text(tmp_path / "dump.gz")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6


def test_size_limits_hold_for_text_files_and_gzip(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr(parser, "MAX_TEXT_BYTES", 1000)
    (tmp_path / "plain").write_text(TEXT)
    (tmp_path / "small.gz").write_bytes(gzip.compress(b" " * 100_000))
    for attempt in (lambda: parse_module(TEXT), *(lambda path=path: load_text(path) for path in tmp_path.iterdir())):
        with pytest.raises(InputError, match="over the limit"):
            attempt()


@pytest.mark.parametrize(
    ("content", "message"),
    [(gzip.compress(TEXT.encode())[:200], "damaged gzip"), (b"\x0a\x08jit\0\0\xff", "binary"), (None, "Cannot read")],
    ids=["cut gzip", "proto", "missing"],
)
def test_unreadable_files(tmp_path, content, message):
    if content:
        (tmp_path / "step").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_text(tmp_path / "step")


def test_a_dump_folder_gives_its_main_module_at_the_best_stage(tmp_path):
    with pytest.raises(InputError, match="holds no HLO text"):
        load_text(tmp_path)
    padding = "\n" * 9000
    for name, text in {
        "module_0001.jit_convert.sm_9.0_gpu_after_optimizations.txt": "HloModule small",
        "module_0002.jit_init_state.sm_9.0_gpu_after_optimizations.txt": "HloModule init" + padding,
        "module_0007.jit_step.before_optimizations.txt": "HloModule early" + padding,
        "module_0007.jit_step.sm_9.0_gpu_after_optimizations-buffer-assignment.txt": "BufferAssignment" + padding,
        "module_0007.jit_step.sm_9.0_gpu_after_optimizations.txt": TEXT,
    }.items():
        (tmp_path / name).write_text(text)
    text, (note,) = load_text(tmp_path)
    assert text == TEXT
    assert "module_0007.jit_step.sm_9.0_gpu_after_optimizations.txt" in note
    assert "3 modules" in note


@pytest.mark.parametrize(
    "work", ["y = f32[8] dot(a, b)", 'custom_call_target="__cublas$gemm"', "y = f32[8] all-reduce(a)"]
)
def test_a_short_step_comes_before_a_long_draw_of_random_numbers(tmp_path, work):
    (tmp_path / "module_0010.jit__lambda.before_optimizations.txt").write_text("HloModule draw" + "\nxor(a, b)" * 999)
    (tmp_path / "module_0012.jit_train_step.before_optimizations.txt").write_text(f"HloModule step\n{work}")
    text, (note,) = load_text(tmp_path)
    assert text.startswith("HloModule step")
    assert note.endswith("Name a file to read module_0010.jit__lambda.")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_of_several_modules_says_which_was_read(tmp_path, newline):
    (tmp_path / "log.hlo").write_bytes(f"HloModule first{newline}HloModule second, x=1{newline}".encode())
    (note,) = load_text(tmp_path / "log.hlo")[1]
    assert "holds 2 modules. Only the first, first, was read: to read second," in note


def test_a_host_dump_is_read_before_its_types_are_widened(tmp_path):
    (tmp_path / "module_0000.jit_f.cpu_after_optimizations.txt").write_text("HloModule widened, and longer than that")
    (tmp_path / "module_0000.jit_f.0001.spmd.after_spmd-partitioning.before_x.txt").write_text("HloModule true")
    assert load_text(tmp_path)[0] == "HloModule true"


def test_the_reader_does_not_import_jax():
    check = "import sys, meshlens.sharding.hlo; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


PIECES = [*'(){}[],="%#\\\n -0', "9" * 30, "-1", "ROOT ", "ENTRY ", "/*", "//", "while", "tuple", "dot", "f32[0]", "é"]
EDITS = st.tuples(st.integers(0, len(TEXT)), st.sampled_from([0, 0, 1, 1, 2, 9, 60]), st.sampled_from(["", *PIECES]))


@settings(max_examples=600)
@given(st.lists(EDITS, min_size=1, max_size=3), st.booleans())
def test_a_mutated_module_is_read_or_refused(edits, scheduled):
    text = TEXT if scheduled else TEXT.replace("is_scheduled=true, ", "")
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        read = ledger(text)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert all(work.bytes >= 0 and work.count > 0 for work in read.kernels + read.collectives)
