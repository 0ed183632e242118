"""Compiles prefill and decode steps drawn at random, and sets each compiled ledger beside the formulas'.

python -m benchmarks.serving_vs_compiler [STEPS [SEED]]
"""

import random
import sys

from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.serving.engine import Platform
from meshlens.roofline.serving.formulas import formula_ledger
from meshlens.roofline.serving.passes import Pass, every_layout, layout_text
from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.models import PRESETS, load_model
from meshlens.sharding.serve.ledger import compile_passes

TARGETS = {"FLOPs": 0.005, "HBM bytes": 0.05, "bytes sent": 0.03, "time": 0.05}
DTYPES = ("bf16", "bf16", "fp8", "fp8", "int8", "fp4", "int4")
H100 = Platform(load_cluster("h100"))


def draw(rng, decode):
    model = load_model(rng.choice(list(PRESETS)))
    layouts = every_layout(model, rng.choice([1, 4, 8, 16, 72]))
    prompt_len = min(rng.choice([200, 1024, 4096, 16384]), model.positions // 2 or sys.maxsize)
    service = Service(model, prompt_len, rng.choice([128, 512]), rng.choice(DTYPES), rng.choice(DTYPES))
    sequences = rng.choice([1, 3, 16, 64, 256] if decode else [1, 1, 2])
    return Pass(service, rng.choice([each for each in layouts if each.pp <= 2]), sequences, decode)


def totals(step, ledger):
    flops = ledger.flops("matmul") + ledger.flops("attention")
    return flops, ledger.hbm_bytes, sum(ledger.sent_bytes().values()), H100.time(step, ledger).seconds


def gaps(step, compiled):
    """Compiled over formula, less 1, for each of `TARGETS`."""
    pairs = zip(totals(step, compiled), totals(step, formula_ledger(step)), strict=True)
    return [float(found / expected - 1 if expected else found) for found, expected in pairs]


def main(count=24, seed=0):
    rng, found = random.Random(seed), {"decode": [], "prefill": []}
    for step, ledger in compile_passes([draw(rng, decode=index % 2 == 0) for index in range(count)]):
        service = step.service
        case = f"{step.name} {service.model.name} {layout_text(step.layout, service.model)}"
        case += f" {step.sequences}×{service.prompt_len} {service.weight_dtype}/{service.cache_dtype}"
        if isinstance(ledger, str):
            print(f"{case}: {ledger}")
            continue
        found[step.name].append(gaps(step, ledger))
        print(f"{case:84}", *(f"{gap:+7.2%}" for gap in found[step.name][-1]), flush=True)
    for name, rows in found.items():
        for (what, target), column in zip(TARGETS.items(), zip(*rows, strict=True), strict=False):
            within = sum(abs(gap) <= target for gap in column)
            print(f"{name}, {what}: {within} of {len(column)} within {target:.1%}, worst {max(column, key=abs):+.2%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
