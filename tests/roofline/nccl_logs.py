"""Logs in the layouts that nccl-tests prints, for any timings."""

H100 = "NVIDIA H100 80GB HBM3"
SIZES = [2**power for power in range(10, 34)]
OPS = {"all_reduce": "sum", "all_gather": "none", "reduce_scatter": "sum", "alltoall": "none", "sendrecv": "sum"}


def bus_factor(program, gpus):
    """From nccl-tests' doc/PERFORMANCE.md."""
    return {"all_reduce": 2 * (gpus - 1) / gpus, "sendrecv": 1}.get(program, (gpus - 1) / gpus)


def ring_times(program, gpus, bus_gb_s, latency_us=30, sizes=SIZES):
    return [(size, latency_us * 1e-6 + size * bus_factor(program, gpus) / (bus_gb_s * 1e9)) for size in sizes]


def _fitted(value, width):
    return next((text for digits in (2, 1) if len(text := f"{value:.{digits}f}") <= width), f"{value:.0f}").rjust(width)


def _row(program, gpus, size, time_s, layout, checked):
    count = size // 4 // (1 if program in ("all_reduce", "sendrecv") else gpus)
    op, rate = OPS[program], size / time_s / 1e9
    labels = f"{'float':>8}  {op:>6}  {-1:>6}"
    if layout == "old":
        labels = f"{'float':>6}" + {"all_gather": "", "alltoall": " " * 8}.get(program, f"  {op:>6}")
    check = ("2e-07" if layout == "old" else "0") if checked else "N/A"
    figures = f"  {_fitted(time_s * 1e6, 7)}  {rate:6.2f}  {rate * bus_factor(program, gpus):6.2f}  "
    in_place = "N/A" if program in ("alltoall", "sendrecv") else check
    return f"{size:12}  {count:12}  {labels}{figures}{check:>5}{figures}{in_place:>5}"


def log(program, times, *, nodes=1, per_node=8, gpu=H100, layout="usual", checked=True):
    """The `old` layout has no groups and no root, and only the `new` one names its program."""
    gpus, group = nodes * per_node, "" if layout == "old" else "Group  0 "
    lines = [f"# Collective test starting: {program}_perf"] * (layout == "new")
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 8589934592 step: 2(factor) warmup iters: 5", "# Using devices"]
    lines += [
        f"#  Rank {rank:2} {group}Pid {900 + rank:6} on node-{rank // per_node} device {rank % per_node:2} [0x1b] {gpu}"
        for rank in range(gpus)
    ]
    lines += ["#", "#       size         count      type   redop    root     time   algbw   busbw #wrong     time"]
    lines += ["#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)"]
    lines += [_row(program, gpus, size, time_s, layout, checked) for size, time_s in times]
    lines += ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 114.556"]
    lines += [f"# Collective test concluded: {program}_perf"] * (layout == "new")
    return "\n".join(lines) + "\n"
