"""Sets predictions beside measured training runs: the published ones that ship with meshlens, or your own.

A table of your own needs the columns gpu, gpus, layers, d_model, d_ff, heads, vocab, seq_len and global_batch_seqs.
docs/accuracy.md lists the others. A row with no step_time_s is only predicted.

Examples:
  meshlens validate
  meshlens validate --runs=our-runs.csv --format=csv
"""

from dataclasses import dataclass, replace

from meshlens.commands.serve.measured import is_serving_table, validate_serving
from meshlens.options.call import PictureOptions, command
from meshlens.options.declaration import option, parse_count_or_all
from meshlens.render.progress import tell
from meshlens.roofline.result import Result

from .scores import validate_runs
from .view import asides

RUNS = "Runs"


@dataclass(frozen=True, kw_only=True)
class ValidateOptions(PictureOptions):
    """The options of `validate`."""

    SECTIONS = (RUNS,)

    runs: str | None = option("FILE", "A CSV table of runs or serving points (default: published runs)", section=RUNS)
    top: int | None = option(
        "N|all", "Rows to list of the worst and of the unmeasured runs", parse_count_or_all, section=RUNS
    )


@command(ValidateOptions)
def validate(options: ValidateOptions) -> Result:
    """Sets predictions beside measured training runs: the published ones, or a table of your own.

    A table with a `prompt_len` column holds serving points, and gives a `ServingValidation`.

    >>> meshlens.validate(runs="our-runs.csv").summary.family_mean_error
    """
    if options.runs and is_serving_table(options.runs):
        options.refuse(["top"], "is for a table of training runs")
        return validate_serving(options.runs)
    validation = replace(validate_runs(options.runs), top=options.top)
    for line in asides(validation):
        tell(line)
    return validation
