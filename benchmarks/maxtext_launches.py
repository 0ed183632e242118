"""Launches that sweeps print, run through the real MaxText: does each reach its step, and cost what the sweep said?

python -m benchmarks.maxtext_launches PYTHON [--launches=40] [--seed=0]

PYTHON is the interpreter of an environment with MaxText. Each launch is one of the five best layouts of a job that is
drawn at random, and takes 10 to 60 s.
"""

import argparse
import random
from typing import NamedTuple

import meshlens
from meshlens.candidates import Candidate
from meshlens.commands.verify import maxtext_report
from meshlens.roofline.errors import InputError
from meshlens.roofline.report import Report
from meshlens.roofline.units import GB

DENSE = ("llama3-1b", "llama3-8b", "llama3-70b", "llama3-405b", "llama2-13b", "qwen3-8b", "qwen3-32b", "gemma3-27b")
MOE = ("mixtral-8x7b", "mixtral-8x22b", "qwen3-30b-a3b", "qwen3-235b-a22b", "gpt-oss-20b", "deepseek-v3")
CLUSTERS = ("h100", "h200", "b200", "tpu-v5p", "tpu-v6e", "tpu-v7x")
LEADERS, TRIES = 5, 50
CLOSE = 0.1


def draw(seed: int) -> Candidate:
    """Returns one of the best layouts of a random job that MaxText can run and that fits."""
    rng = random.Random(seed)
    moe = rng.random() < 0.35
    more = rng.choices([{}, {"precision": "fp8"}, {"lora": 16}], [6, 2, 0 if moe else 2])[0]
    for _ in range(TRIES):
        gpus = rng.choice([8, 16, 32] if "lora" in more else [32, 64, 128, 256])
        job = {"model": rng.choice(MOE if moe else DENSE), "seq_len": rng.choice([2048, 4096, 8192]), **more}
        job |= {"cluster": rng.choice(CLUSTERS), "gpus": gpus, "batch": gpus * rng.choice([1, 2, 4, 8])}
        try:
            rows = meshlens.sweep(trainer="maxtext", **job).rows
        except InputError:
            continue
        if fitting := [row for row in rows[:LEADERS] if row.figures.fits]:
            return rng.choice(fitting)
    raise RuntimeError(f"None of {TRIES} jobs fits.")


class Outcome(NamedTuple):
    """A launch, and the report of MaxText's own program for it."""

    launched: Candidate
    real: Report

    @property
    def errors(self) -> tuple[float, float]:
        """The sweep's step time and memory, as shares above those of MaxText's program."""
        promised = self.launched.report
        return promised.step_time_s / self.real.step_time_s - 1, promised.memory_bytes / self.real.memory_bytes - 1

    @property
    def false_fit(self) -> bool:
        """Whether the sweep called it a safe fit, and MaxText's program does not fit."""
        return self.launched.report.fit == "yes" and not self.real.fits


def described(candidate: Candidate) -> str:
    """Returns the job, the cluster and the layout in a line."""
    job = candidate.problem.job
    kind = f"{job.precision} LoRA" if job.lora else job.precision
    return f"{job.model.name} {kind} {job.batch}x{job.seq_len} {candidate.problem.cluster.name} {candidate.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--launches", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    outcomes = []
    for seed in range(args.seed, args.seed + args.launches):
        candidate = draw(seed)
        try:
            outcomes.append(outcome := Outcome(candidate, maxtext_report(candidate, args.python)))
        except InputError as error:
            print(f"{seed}: failed  {described(candidate)}\n  {error.message}", flush=True)
            continue
        time, memory = outcome.errors
        size = outcome.real.memory_bytes / GB
        print(f"{seed}: time {time:+4.0%}, memory {memory:+4.0%} of {size:3.0f} GB  {described(candidate)}", flush=True)
    close = [[abs(error) <= CLOSE for error in outcome.errors] for outcome in outcomes]
    print(f"Reached their step: {len(outcomes)} of {args.launches}")
    print(f"Within {CLOSE:.0%}: {sum(time for time, _ in close)} in time, {sum(size for _, size in close)} in memory")
    print(f"Safe fits that do not fit: {sum(outcome.false_fit for outcome in outcomes)}")


if __name__ == "__main__":
    main()
