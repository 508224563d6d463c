"""Safetensors files, one tensor at a time.

The `safetensors` package writes only what is all in memory at once, and eight ranks' optimizer states need not fit.
"""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netprobe.support.errors import DamagedError

Array = np.ndarray[Any, np.dtype[Any]]
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
TAGS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "BOOL": "?"}


def numpy_type(tag: str) -> np.dtype[Any]:
    if tag in ("BF16", "U16"):  # Paddle stores bfloat16 as uint16
        import ml_dtypes  # only one engine brings it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_TYPES[tag])


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    tag: str
    shape: tuple[int, ...]
    offset_bytes: int

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """Read a range of the flattened elements. A mapped file would crash the process if it shrank."""
        dtype = numpy_type(self.tag)
        count = (math.prod(self.shape) if stop is None else stop) - start
        raw = np.fromfile(
            self.path, np.uint8, count * dtype.itemsize, offset=self.offset_bytes + start * dtype.itemsize
        )
        if raw.size != count * dtype.itemsize:
            raise DamagedError(f"{self.path.name} is cut short")
        return raw.view(dtype)

    def whole(self) -> Array:
        return self.read().reshape(self.shape)


@dataclass(frozen=True)
class PendingTensor:
    name: str
    tag: str
    shape: tuple[int, ...]
    fetch: Callable[[], Array]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * numpy_type(self.tag).itemsize


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Read a file's list of tensors, and its metadata."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length) if length <= MAX_HEADER_BYTES else b"")
        metadata = header.pop("__metadata__", None) or {}
        expected = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        tensors = {
            name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
            for name, entry in header.items()
        }
    except OSError as error:
        raise DamagedError(f"{path.name} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedError(
            f"{path.name} is not a safetensors file (a Git LFS pointer, or a failed download?)"
        ) from None
    if (size := path.stat().st_size) < expected:
        raise DamagedError(f"{path.name} has {size} of its {expected} bytes")
    if unknown := {tensor.tag for tensor in tensors.values()} - {*_TYPES, "BF16", "U16"}:
        raise DamagedError(f"{path.name} holds {min(unknown)} tensors, and quantised weights cannot be trained")
    return tensors, metadata


def write_tensors(path: Path, tensors: Iterable[PendingTensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file, and flush it to the disk."""
    # Wider types first keeps every tensor aligned.
    ordered = sorted(tensors, key=lambda tensor: -numpy_type(tensor.tag).itemsize)
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for tensor in ordered:
        start, end = end, end + tensor.size_bytes
        header[tensor.name] = {"dtype": tensor.tag, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in ordered:
            array = np.ascontiguousarray(tensor.fetch(), numpy_type(tensor.tag))
            assert array.shape == (tensor.shape or (1,)), (tensor.name, array.shape, tensor.shape)
            file.write(array.reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())
