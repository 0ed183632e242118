"""Costs and counts that users declare, and the hardware that a dump names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.sharding.hlo import Backend, Declared, OpCost, dump_target, parse_module, read_module
from tests.sharding.hlo.programs import ledger_of, module_text

PLACE = 'metadata={op_name="jit(f)/jvp(sampler)/%s" source_file="/home/me/decode.py" source_line=%d}'
DECODE = module_text(
    f"""x = bf16[64,32] parameter(0)
    ROOT loop = bf16[64,32] while(x), condition=condition, body=body, {PLACE % ("while", 41)}""",
    above=f"""
    condition {{
      x = bf16[64,32] parameter(0)
      ROOT go = pred[] custom-call(x), custom_call_target="TopK"
    }}
    body {{
      x = bf16[64,32] parameter(0)
      ROOT y = bf16[64,32] custom-call(x), custom_call_target="pallas_call", \
backend_config={{name = "scan_fwd"}}, {PLACE % ("pallas_call", 12)}
    }}""",
)


def declared_ledger(kernels=None, loops=None):
    return read_module(parse_module(DECODE), declared=Declared.of(kernels, loops)).ledger


def test_what_is_not_declared_is_listed_under_a_name_that_declares_it():
    assert [(each.kind, each.name) for each in declared_ledger().unknown] == [("loop", "loop"), ("kernel", "scan_fwd")]


@pytest.mark.parametrize(
    ("kernel", "loop"), [("scan_fwd", "loop"), ("decode.py:12", "me/decode.py:41"), ("sampler", "sampler")]
)
def test_a_declared_kernel_in_a_declared_loop(kernel, loop):
    ledger = declared_ledger({kernel: {"flops": 3e9, "bytes": 5e6}}, {loop: 256})
    assert (ledger.flops("matmul"), ledger.unknown, ledger.notes) == (256 * 3e9, (), ())
    assert [(each.bytes, each.count) for each in ledger.kernels if each.kind == "matmul"] == [(5e6, 256)]


def test_a_cost_without_bytes_moves_its_operands_and_results():
    (kernel,) = (each for each in declared_ledger("scan_fwd:flops=1k,kind=attention").kernels if each.flops)
    assert (kernel.kind, kernel.flops, kernel.bytes) == ("attention", 1000, 2 * 64 * 32 * 2)


def test_a_part_of_a_name_fits_nothing_and_the_note_offers_what_would():
    ledger = declared_ledger({"scan": 1e9}, {"code.py:41": 3})
    assert len(ledger.unknown) == 2
    assert "scan_fwd" in ledger.notes[0] and "/home/me/decode.py:41" in ledger.notes[1]


@pytest.mark.parametrize(
    ("kernels", "loops", "message"),
    [
        ("scan_fwd", None, "my_kernel:flops=2T"),
        ({"k": {"flop": 1}}, None, "flops"),
        ({"k": {"flops": -1}}, None, "zero or more"),
        ({"k": {"flops": float("nan")}}, None, "flops"),
        ({"k": OpCost(1, kind="gemm")}, None, "matmul"),
        (None, {"loop": 2.5}, "whole number"),
        (None, 256, "decode.py:41=256"),
        (None, "decode.py:41", "decode.py:41=256"),
    ],
)
def test_a_bad_declaration_is_refused_with_the_fix(kernels, loops, message):
    with pytest.raises(InputError, match=message):
        Declared.of(kernels, loops)


@given(st.sampled_from(["scan_fwd", "a/b.py:7", "C:\\b.py:7", "__gpu$x.y", "my scope"]), st.integers(1, 10**15))
def test_text_and_mappings_declare_the_same(name, number):
    as_text = Declared.of(f"{name}:flops={number}", [f"{name}={number}"])
    assert as_text == Declared.of({name: number}, {name: number})


TPU_TEXT = module_text(
    """x = bf16[256,128]{1,0:T(8,128)(2,1)} parameter(0)
    near = bf16[256,128]{1,0:T(8,128)(2,1)S(1)} copy(x)
    ROOT y = bf16[256,128]{1,0:T(8,128)(2,1)} negate(near)""",
    header="is_scheduled=true, entry_computation_layout={(bf16[256,128]{1,0:T(8,128)(2,1)})->bf16[256,128]}",
)
V5P = "version: TPU_VERSION_VIPERFISH\nchips_per_host_bounds { x: 2 y: 2 z: 1 }\nhost_bounds {\n x: 2\n y: 2\n z: 8\n}"


@pytest.mark.parametrize(
    ("name", "beside", "expected"),
    [
        ("step.hlo", {}, Backend("tpu")),
        ("module_1.f.sm_9.0a_gpu_after_optimizations.txt", {}, Backend("gpu", "sm_90a")),
        ("module_1.f.gfx942_gpu_after_optimizations.txt", {}, Backend("gpu", "gfx942")),
        (
            "module_1.f.sm_9.0a_gpu_after_optimizations.txt",
            {"module_1.f.gpu_target_config.pbtxt": 'device_description_str: "NVIDIA H200"'},
            Backend("gpu", "NVIDIA H200"),
        ),
        ("module_1.f.txt", {"module_1.f.target_arguments.txt": V5P}, Backend("tpu", "TPU v5", "4x4x8")),
    ],
)
def test_a_dump_names_its_hardware_as_a_file_and_as_a_folder(tmp_path, name, beside, expected):
    for file, text in {name: TPU_TEXT, **beside}.items():
        (tmp_path / file).write_text(text)
    module = parse_module(TPU_TEXT)
    assert dump_target(tmp_path / name, module) == dump_target(tmp_path, module) == expected


def test_a_tpus_vector_memory_is_not_its_hbm():
    ledger, array_bytes = read_module(parse_module(TPU_TEXT)).ledger, 256 * 128 * 2
    assert (ledger.hbm_bytes, ledger.memory_bytes) == (2 * array_bytes, 2 * array_bytes)


@pytest.mark.parametrize(
    "scope", ["my_expert_system", "no_rematted_computation", "conv_transpose(3)", "optimizer_free", "ragged_dot", "mha"]
)
def test_the_name_of_a_scope_changes_nothing(scope):
    def kernel(name):
        entry = f"""x = bf16[8,64,64] parameter(0)
        ROOT y = bf16[8,64,64] dot(x, x), lhs_batch_dims={{0}}, rhs_batch_dims={{0}}, lhs_contracting_dims={{2}}, \
rhs_contracting_dims={{1}}, metadata={{op_name="jit(f)/{name}/dot_general"}}"""
        return vars(*ledger_of(entry).kernels) | {"scope": ""}

    assert kernel(scope) == kernel("plain")
