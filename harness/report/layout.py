"""Prepare the report's tables of the parallel layout and the recipe."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from harness.protocol.parallel_dims import ParallelDims
from harness.report.sources import Run
from netprobe.support.redact import Redactor

MAX_NODES_SHOWN = 128


@dataclass(frozen=True)
class Layout:
    degrees: dict[str, int]
    """The parallel degrees, from outermost to innermost. Empty for a user's script, which sets its own layout."""
    nnodes: int
    nproc_per_node: int
    training_nodes: list[int] = field(default_factory=list)
    """The nodes' ranks, in the order of their workers. Empty if that is the order of their ranks."""

    @property
    def shown_nodes(self) -> list[int]:
        return list((self.training_nodes or range(self.nnodes))[:MAX_NODES_SHOWN])

    def place(self, rank: int) -> dict[str, int]:
        """Return the rank's index in each parallel dimension whose degree is above 1."""
        place = {}
        for name, degree in reversed(self.degrees.items()):
            rank, place[name] = divmod(rank, degree)
        return {name: place[name] for name, degree in self.degrees.items() if degree > 1}


def layout_of(run: Run) -> Layout | None:
    if not (state := run.state):
        return None
    degrees: dict[str, int] = {}
    if (parallel := state.recipe.get("parallel")) and not run.own_script:
        # The Trainer's order, which is not fleet's own default.
        inner = {name: parallel.get(name) or 1 for name in ("sharding", "pp", "tp")}
        degrees = {"dp": max(ParallelDims(state.nnodes * state.nproc_per_node, **inner).dp, 1), **inner}
    return Layout(degrees, state.nnodes, state.nproc_per_node, state.training_nodes)


def recipe_rows(run: Run, redactor: Redactor) -> list[tuple[str, str]]:
    """Return the recipe as pairs of dotted key and value, with secrets masked and unused sections left out."""
    recipe = redactor.values(run.state.recipe) if run.state else {}
    unused = ("kubernetes", "slurm", *(["train"] if run.own_script else []))
    return list(_flatten({name: value for name, value in recipe.items() if name not in unused}))


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value not in (None, []):
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
