"""The state that a rank saves, as arrays in host memory."""

import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from harness.checkpoints.pieces import PendingPiece, Piece
from harness.models.tensor_files import Array, numpy_type
from harness.training.state import StateFiles, tag_of

_ALIGNMENT = 64


def _values(tensor: Any, count: int) -> Array:
    """Return a tensor as a flat array, without the padding that sharding adds. On the host this makes no copy."""
    dtype = numpy_type(tag_of(tensor))
    if tensor.place.is_cpu_place() and tensor.is_contiguous() and count:
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(tensor.data_ptr())
        return np.frombuffer(memoryview(memory), dtype)
    return tensor.numpy().view(dtype).reshape(-1)[:count]


def _pending(piece: Piece, tensor: Any) -> PendingPiece:
    return PendingPiece(piece, tag_of(tensor), functools.partial(_values, tensor, piece.stop - piece.start))


def without_copy(files: StateFiles) -> dict[str, list[PendingPiece]]:
    """Fetch each tensor only as it is written. Training must wait until all are."""
    return {name: [_pending(*entry) for entry in entries] for name, entries in files.items()}


def _entries(files: StateFiles) -> Iterator[tuple[Piece, Any]]:
    return (entry for entries in files.values() for entry in entries)


def _room_for(tensor: Any) -> int:
    return -(-math.prod(tensor.shape) * numpy_type(tag_of(tensor)).itemsize // _ALIGNMENT) * _ALIGNMENT


def size_bytes(files: StateFiles) -> int:
    return sum(_room_for(tensor) for _, tensor in _entries(files))


class HostCopy:
    """One block of memory that every background save uses again. Mapping new memory takes longer than filling it."""

    def __init__(self, files: StateFiles) -> None:
        self._memory = np.empty(size_bytes(files), np.uint8)
        self._tensors: dict[Piece, Any] = {}
        start = 0
        for piece, tensor in _entries(files):
            # Paddle takes uint16 for bfloat16.
            dtype = np.uint16 if tensor.dtype == paddle.bfloat16 else numpy_type(tag_of(tensor))
            room = self._memory[start : start + _room_for(tensor)]
            self._tensors[piece] = core.eager.Tensor(value=room.view(dtype), place=paddle.CPUPlace(), zero_copy=True)
            start += room.size

    def map_pages(self) -> None:
        """Make the kernel hand over the memory now. Training can go on meanwhile."""
        self._memory.fill(0)

    def take(self, files: StateFiles) -> dict[str, list[PendingPiece]]:
        """Copy the state. Writing the result needs no call of Paddle's."""
        with paddle.no_grad():
            return {name: [self._copy(*entry) for entry in entries] for name, entries in files.items()}

    def _copy(self, piece: Piece, tensor: Any) -> PendingPiece:
        host = self._tensors[piece]
        host.copy_(tensor, True)
        values = _values(host, piece.stop - piece.start)
        return PendingPiece(piece, tag_of(tensor), lambda: values)
