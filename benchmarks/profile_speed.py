"""Times `explain` on a long profile against JAX's own reader: `python -m benchmarks.profile_speed [MEGABYTES]`.

The profile is the H100 trace in examples/, with its kernels repeated until the file has that size.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

from meshlens.sharding.profile.xplane import Message
from tests.sharding.profile.writer import field, varint

REAL = Path(__file__).parents[1] / "examples" / "h100_decoder.xplane.pb.gz"
DEVICES = 4
WITH_JAX = """
import sys
from jax.profiler import ProfileData
planes = [plane for plane in ProfileData.from_file(sys.argv[1]).planes if plane.name.startswith("/device")]
sum(len(dict(event.stats)) for plane in planes for line in plane.lines for event in line.events)
"""


def _encoded(fields: list[tuple[int, int | Message]]) -> bytes:
    return b"".join(field(number, value if isinstance(value, int) else bytes(value)) for number, value in fields)


def _repeated(line: Message, size_bytes: float) -> bytes:
    """Returns a stream's last step again and again, each time later and with later launches."""
    events = [list(event) for event in line.children(4)][-290:]
    # An event's second field is its start, and its first stat is the number of its launch.
    templates = [
        (_encoded(event[:1]), event[1][1], _encoded(event[2:3]), dict(event[3][1]), event[4:]) for event in events
    ]
    rests = [b"".join(field(4, bytes(stat)) for _, stat in rest) for *_, rest in templates]
    parts, size = [_encoded(list(line.header())[:2])], 0
    while size < size_bytes:
        step = len(parts)
        copies = []
        for (kind, start_ps, duration, launch, _), rest in zip(templates, rests, strict=True):
            number = field(4, field(1, launch[1]) + field(3, launch.get(3, launch.get(4)) + 1000 * step))
            copies.append(field(4, kind + field(2, start_ps + step * 7 * 10**9) + duration + number + rest))
        parts.append(b"".join(copies))
        size += len(parts[-1])
    return b"".join(parts)


def write_long_profile(path: Path, size_bytes: float) -> None:
    """Writes a profile of several GPUs that each ran the same steps."""
    data = gzip.decompress(REAL.read_bytes())
    planes = {plane.name: plane for plane in Message(data, 0, len(data)).children(1)}
    gpu = planes["/device:GPU:0"]
    line = field(3, _repeated(next(gpu.children(3)), size_bytes / DEVICES))
    tables = _encoded([(number, value) for number, value in gpu if number > 3])
    with path.open("wb") as file:
        file.write(field(1, bytes(planes["/host:metadata"])))
        for device in range(DEVICES):
            name = field(2, f"/device:GPU:{device}")
            file.writelines([b"\n", varint(len(name) + len(line) + len(tables)), name, line, tables])


def measure(*command: str) -> tuple[float, float]:
    """Returns the CPU seconds of a command, and the peak bytes of its largest process."""
    report = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True)"
    report += "; used = r.getrusage(r.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)"
    seconds, peak_bytes = subprocess.check_output([sys.executable, "-c", report, sys.executable, *command]).split()
    return float(seconds), float(peak_bytes)


def main(megabytes: str = "1000") -> None:
    """Prints the time and the memory of each reader."""
    with tempfile.TemporaryDirectory() as folder:
        write_long_profile(path := Path(folder, "long.xplane.pb"), float(megabytes) * 1e6)
        print(f"A profile of {path.stat().st_size / 1e6:,.0f} MB")
        readers = {"meshlens explain": "import sys, meshlens; print(meshlens.explain(sys.argv[1]))"}
        # JAX's reader holds the whole file several times over.
        readers |= {"jax.profiler.ProfileData, reading alone": WITH_JAX} if float(megabytes) <= 250 else {}
        for name, code in readers.items():
            seconds, peak_bytes = measure("-c", code, str(path))
            print(f"{name}: {seconds:.1f} CPU seconds, {peak_bytes / 1e6:,.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
