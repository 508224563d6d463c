"""`data.eval_fraction`. A record's side follows from its content, so all its copies, in any file, are on one side."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from harness.protocol.events import Alive, emit
from netprobe.support.errors import InputError


@dataclass(frozen=True)
class Side:
    seed: int
    threshold: int
    """The highest draw that is held out."""
    held_out: bool

    def has(self, record: object) -> bool:
        emit(Alive())
        return (_draw(self.seed, record) <= self.threshold) == self.held_out


def _draw(seed: int, record: object) -> int:
    content = json.dumps([seed, record], sort_keys=True, default=str).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def find_threshold(records: Iterable[object], seed: int, fraction: float) -> int:
    """Hold out this share of the different records, but at least one, and never all."""
    draws = array("Q")
    for record in records:
        draws.append(_draw(seed, record))
        emit(Alive())
    different = np.unique(draws)
    if len(different) < 2:
        raise InputError("data.eval_fraction: all records of data.train are the same, so none can be held out.")
    return int(different[min(max(round(fraction * len(different)), 1), len(different) - 1) - 1])
