"""Gives launches to a real trainer's own parser and checks. It runs in that trainer's environment, with no GPU.

    python real_checks.py TRAINER launches.json results.json

Each result is `{"error": ...}`, or what the trainer made of the launch.
"""

import builtins
import contextlib
import io
import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def maxtext(launch):
    from maxtext.configs import pyconfig

    devices = [SimpleNamespace(slice_index=0)] * launch["devices"]
    extra = ["run_name=r", "skip_jax_distributed_system=true", f"num_slices={launch['slices']}", "log_config=false"]
    with (
        mock.patch("jax.devices", return_value=devices),
        mock.patch("jax.distributed.is_initialized", return_value="hardware=gpu_multiprocess" in launch["args"]),
    ):
        config = pyconfig.initialize(["train.py", launch["program"][-1], *launch["args"], *extra])
    return {key: value for key, value in config.get_keys().items() if isinstance(value, int | float | str)}


def megatron(launch):
    import torch
    from megatron.core import utils
    from megatron.training import argument_utils, arguments
    from packaging.version import Version

    os.environ["WORLD_SIZE"] = str(launch["devices"])
    extra = ["--mock-data", "--tokenizer-type=NullTokenizer", "--train-iters=10", "--lr=1e-4"]
    gpu = SimpleNamespace(major=10 if launch["blackwell"] else 9, minor=0)
    with (
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *launch["args"], *extra]),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(gpu.major, 0)),
        mock.patch.object(utils, "get_te_version", return_value=Version("2.20.0")),
        # These fused kernels come from Transformer Engine.
        mock.patch("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb"),
        mock.patch.multiple("megatron.core.transformer.moe.moe_utils", **dict.fromkeys(FUSED_KERNELS, object)),
    ):
        args = arguments.validate_args(arguments.parse_args())
        argument_utils.core_transformer_config_from_args(args)
    return {key: value for key, value in vars(args).items() if isinstance(value, int | float | str)}


FUSED_KERNELS = [
    *("fused_permute", "fused_permute_with_probs", "fused_unpermute"),
    *("fused_sort_chunks_by_index", "fused_sort_chunks_by_index_with_probs"),
]


def torchtitan(launch):
    from torchtitan.config import ConfigLoader
    from torchtitan.config.format import format_config
    from torchtitan.distributed import parallelism_context, pipeline_parallel

    for name, text in launch["files"].items():
        sys.modules[Path(name).stem] = module = type(sys)(Path(name).stem)
        exec(text, vars(module))
    config = ConfigLoader().load(launch["args"])
    topology = SimpleNamespace(world_size=launch["devices"], real_pp_group_for_fake_spmd=None)
    context = parallelism_context.ParallelismContext.from_config(config.parallelism, topology, dump_folder="")
    stages = 1
    if context.pp > 1:
        stages, *weights = pipeline_parallel._get_pipeline_metadata(context, config.parallelism, config.model)
        pipeline_parallel._generate_llm_fqn_per_model_part(stages, *weights)
    return {"printed": format_config(config), "stages": stages}


def transformers(family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family["name"], **family["changes"])
    with torch.device("meta"):
        model = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))(config)
    return {"config": json.loads(config.to_json_string(use_diff=False)), "params": model.num_parameters()}


def allow_nightly_imports():
    """torchtitan is written for nightly builds of PyTorch and its kernels. Names that releases lack become stubs."""
    plain_import = builtins.__import__

    def lenient_import(name, globals=None, locals=None, fromlist=(), level=0):
        module = plain_import(name, globals, locals, fromlist, level)
        if name.startswith("torch.") and (globals or {}).get("__name__", "").startswith("torchtitan"):
            for missing in [wanted for wanted in fromlist or () if not hasattr(module, wanted)]:
                setattr(module, missing, type(missing, (), {}))
        return module

    builtins.__import__ = lenient_import
    sys.modules["torchtitan.models.common.attn_gym"] = mock.MagicMock()


def main(trainer, given, results):
    if trainer == "torchtitan":
        allow_nightly_imports()
    found = []
    for launch in json.loads(Path(given).read_text()):
        said = io.StringIO()
        try:
            with mock.patch.dict(os.environ, launch["environment"]), contextlib.redirect_stderr(said):
                found.append(globals()[trainer](launch))
        except (Exception, SystemExit):
            found.append({"error": traceback.format_exc(limit=0)[-700:] + said.getvalue().partition("error:")[2]})
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
