"""Times `validate` on 3,000 distinct rows, against pricing them one by one: `python -m benchmarks.validate_speed`."""

import csv
import itertools
import tempfile
import time
from pathlib import Path

from meshlens.commands.validate.runs import read_runs
from meshlens.commands.validate.scores import compare, validate_runs

JOB = {"gpu": "h100", "gpus": 64, "stack": "megatron", "d_model": 4096, "d_ff": 14336, "heads": 32, "vocab": 32000}
JOB |= {"seq_len": 4096, "global_batch_seqs": 512, "zero": 1, "fsdp": 1, "cp": 1, "virtual_stages": 1}


def main() -> None:
    choices = itertools.product(range(8, 108), (1, 2, 4, 8, 16), (1, 2, 4), ("none", "full"))
    rows = [
        JOB | {"layers": layers, "tp": tp, "pp": pp, "remat": remat, "microbatch_seqs": 1, "sequence_parallel": 1}
        for layers, tp, pp, remat in choices
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.csv")
        with path.open("w", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        start = time.process_time()
        together = validate_runs(path).runs
        middle = time.process_time()
        alone = [compare(run, run.setup.report()) for run in read_runs(path)[0]]
        grids_s, loop_s = middle - start, time.process_time() - middle
    assert len(together) == len(alone) == len(rows)
    print(f"{len(rows):,} rows: {grids_s:.2f} s as grids, {loop_s:.2f} s one by one, {loop_s / grids_s:.1f} times.")


if __name__ == "__main__":
    main()
