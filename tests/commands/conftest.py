import csv
import io
import json
from dataclasses import dataclass, replace

import pytest

from meshlens import cli
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.sharding.compiler import batch


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    @property
    def csv(self):
        assert self.status in (0, 1), self.err
        return list(csv.DictReader(io.StringIO(self.out)))

    @property
    def words(self):
        """The output with its line breaks and padding taken out."""
        assert self.status in (0, 1), self.err
        assert max(map(len, self.out.splitlines())) <= 100
        return " ".join(self.out.split())

    @property
    def refusal(self):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self.err
        return self.err


@pytest.fixture
def meshlens(capsys):
    """Runs a command line in this process. The first argument is split at spaces; the others are taken whole."""

    def run(line, *whole):
        status = cli.run([*line.split(), *map(str, whole)])
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def tiny():
    return "--model=name=tiny,layers=2,d_model=256,heads=8,d_ff=512,vocab=1024 --seq_len=256"


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for XLA with the formulas' ledger, changed by `alter(layout, ledger)`; text makes the compile fail."""

    class Compiler:
        def __init__(self):
            self.asked, self.alter = [], lambda layout, ledger: ledger

        def __call__(self, job, layouts, **settings):
            self.settings = settings
            for layout in reversed(layouts):
                self.asked.append(layout)
                made = self.alter(layout, replace(formula_ledger(job, layout), source="host"))
                yield (
                    batch.CompiledLayout(layout, failure=made)
                    if isinstance(made, str)
                    else batch.CompiledLayout(layout, made)
                )

    monkeypatch.setattr(batch, "compile_layouts", stand_in := Compiler())
    return stand_in
