"""The recipe's `slurm` section, which only `python -m harness slurm` reads."""

from typing import Annotated

from pydantic import Field

from harness.recipe.fields import InputPath, Section
from harness.recipe.kubernetes import matching

Word = Annotated[str, matching(r"[\w.,:=/+-]+", "should be one word, without spaces or quotes")]
Line = Annotated[str, Field(min_length=1), matching(r"[^\0\r\n]*", "should be one line")]
Option = Annotated[
    str, matching(r"--[a-z][a-z-]*(=[^\0\r\n\"\\]+)?", 'should be --name or --name=value, without " or \\')
]
TimeLimit = Annotated[
    str,
    matching(r"([0-9]{1,4}-)?[0-9]{1,7}(:[0-9]{1,2}){0,2}", "should be minutes, hours:minutes:seconds or days-hours"),
]


class Slurm(Section):
    """A site's settings for `python -m harness slurm`. A running job does not read them."""

    partition: Word | None = None
    """Unless given: the cluster's default."""
    account: Word | None = None
    """The account to charge."""
    time_limit: TimeLimit | None = None
    """As sbatch writes it, such as `24:00:00`. Unless given: the partition's. The job saves before it."""
    gres: Word | None = None
    """Generic resources for each node, such as `xpu:8`. The name is the site's."""
    exclusive: bool = True
    """Take whole nodes, with all their cores and memory."""
    max_requeues: int | None = Field(default=None, ge=0)
    """Requeues at the time limit or after a lost node. Unless given: 10, and 0 for `command`, which may not resume."""
    options: list[Option] = Field(default_factory=list)
    """More options for sbatch, such as `--qos=high`."""
    setup: list[Line] = Field(default_factory=list)
    """Shell lines to run first, such as `module load xre`."""
    python: Line | None = None
    """The nodes' interpreter. Unless given: the one that writes the script, or `python` in an image."""
    image: Line | None = None
    """An Apptainer image to run in: a `.sif` file or a `docker://` address. `--image` wins."""
    binds: list[InputPath] = Field(default_factory=list)
    """More paths for the image to see, besides those of the recipe."""
