"""What a GB200 NVL72 rack gains over 72 H100s in serving DeepSeek-V3, and where the gain comes from.

`python -m benchmarks.nvl72 [TOKENS_PER_S_PER_USER]` swaps the parts of an H100 cluster for the rack's, in every order.
A part gains more after some others than before them, so its factor is the geometric mean over the orders.
"""

import sys
from functools import cache
from itertools import permutations
from statistics import geometric_mean

import meshlens
from meshlens.commands.serve.sentences import layout_of
from meshlens.roofline.hardware.cluster import build_cluster

H100, RACK = (meshlens.load_cluster(name).to_dict() for name in ("h100", "gb200"))
MEMORY_KEYS = ("memory_gb", "hbm_gb_s")
PARTS = ("arithmetic", "memory", "NVLink domain", "number format")
# Only Blackwell's arithmetic multiplies fp4.
ORDERS = [order for order in permutations(PARTS) if order.index("arithmetic") < order.index("number format")]


@cache
def best(parts, speed):
    """The best point with these parts of the rack. Both have an fp8 cache, and a prefill pool of their own."""
    chip, memory, network = (RACK if part in parts else H100 for part in PARTS[:3])
    gpu = chip["gpu"] | {key: memory["gpu"][key] for key in MEMORY_KEYS}
    return meshlens.serve(
        model="deepseek-v3",
        cluster=build_cluster(network | {"gpu": gpu}, "mixed"),
        gpus=72,
        pools="separate",
        weight_dtype="fp4" if "number format" in parts else "fp8",
        dense_dtype="fp8",
        cache_dtype="fp8",
        prompt_len=2048,
        output_len=1024,
        max_tpot=1 / speed,
    ).report


def gain(part, speed):
    def in_order(order):
        before = frozenset(order[: order.index(part)])
        return best(before | {part}, speed).tokens_per_s_per_gpu / best(before, speed).tokens_per_s_per_gpu

    return geometric_mean(map(in_order, ORDERS))


def main(speed):
    ends = {"H100": best(frozenset(), speed), "NVL72": best(frozenset(PARTS), speed)}
    for name, report in ends.items():
        missed = "" if report.meets_limits else ", too slow"
        rate = f"{report.tokens_per_s_per_gpu:,.0f} tokens/s a GPU"
        print(
            f"{name}: {rate} with {layout_of(report)} at a batch of {report.batch:,}, bound by {report.bound}{missed}"
        )
    print(f"gain: {ends['NVL72'].tokens_per_s_per_gpu / ends['H100'].tokens_per_s_per_gpu:.1f}")
    for part in PARTS:
        print(f"  {part}: {gain(part, speed):.2f}")


if __name__ == "__main__":
    for speed in sys.argv[1:] or [50]:
        print(f"At {speed} tokens/s a user")
        main(float(speed))
