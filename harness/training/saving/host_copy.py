"""The state that a rank saves, as arrays in host memory. Each byte leaves the card once."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from harness.checkpoints.pieces import PendingPiece, Piece
from harness.models.tensor_files import Array, numpy_type
from harness.training.cards import copy_to_host, flat_values, is_on_host, tag_of
from harness.training.state import StateFiles


def _unpadded(piece: Piece, tensor: Any) -> Any:
    """Return a view without the padding that sharding adds to its flat slices."""
    count = piece.stop - piece.start
    return tensor._slice(0, count) if 0 < count < tensor.size else tensor


def _values(piece: Piece, tensor: Any) -> Array:
    return flat_values(_unpadded(piece, tensor))[: piece.stop - piece.start]  # a slice may be all padding


def without_copy(files: StateFiles) -> dict[str, list[PendingPiece]]:
    """Fetch each tensor only as it is written. Training must wait until all are."""
    return {
        name: [PendingPiece(piece, tag_of(each), functools.partial(_values, piece, each)) for piece, each in entries]
        for name, entries in files.items()
    }


def _entries(files: StateFiles) -> Iterator[tuple[Piece, Any]]:
    return (entry for entries in files.values() for entry in entries)


def size_bytes(files: StateFiles) -> int:
    return sum((piece.stop - piece.start) * numpy_type(tag_of(tensor)).itemsize for piece, tensor in _entries(files))


class HostCopy:
    """Memory that every background save uses again. Getting new memory takes longer than filling it."""

    def __init__(self, files: StateFiles) -> None:
        self._rooms = {
            piece: np.empty(piece.stop - piece.start, numpy_type(tag_of(tensor)))
            for piece, tensor in _entries(files)
            if is_on_host(tensor)
        }
        """For the state that is on the host: all of it on CPU, and an offloaded optimizer's."""
        self._pinned: dict[Piece, Any] = {}
        """For the state on the card. Only Paddle can pin memory, and it does so in the first save."""

    def map_pages(self) -> None:
        """Make the kernel hand over the memory now. Training can go on meanwhile."""
        for room in self._rooms.values():
            room.view(np.uint8).fill(0)

    def take(self, files: StateFiles) -> dict[str, list[PendingPiece]]:
        """Copy the state. Writing the result needs no call of Paddle's."""
        with paddle.no_grad():
            return {name: [self._copy(*entry) for entry in entries] for name, entries in files.items()}

    def _copy(self, piece: Piece, tensor: Any) -> PendingPiece:
        if piece in self._rooms:
            values = self._rooms[piece]
            values[:] = _values(piece, tensor)
        else:
            if piece in self._pinned:
                self._pinned[piece].copy_(_unpadded(piece, tensor), True)
            else:
                self._pinned[piece] = copy_to_host(_unpadded(piece, tensor))
            values = _values(piece, self._pinned[piece])
        return PendingPiece(piece, tag_of(tensor), lambda: values)
