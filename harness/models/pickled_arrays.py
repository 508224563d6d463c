"""Read the arrays in a pickle: Paddle's `.pdparams`, or PyTorch's `.bin`.

A pickle calls whatever functions it names, so neither library's loader is safe. Here each name that such files use
stands for a small function of this module, and any other name is refused. Not even NumPy's own constructors are
exposed: with a type of objects, they would take the file's bytes for pointers.
"""

import functools
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.models.tensor_files import Array
from netprobe.support.errors import InputError

_NUMBER_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "b1")
_TORCH_TYPES = {
    "HalfStorage": "<f2",
    "BFloat16Storage": "<u2",  # as Paddle stores it
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "BoolStorage": "?",
}
_SLICED = "UnpackBigParamInfor@@"  # typos: disable-line
"""With a pickle protocol below 4, Paddle cuts each array of over 1 GiB into slices, and lists them under this key."""


class _NotAnArray(Exception):
    """The text names what the file asks for."""


class _Type:
    """Stands for `numpy.dtype`."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMBER_TYPES:
            raise _NotAnArray(f"an array of the type {code}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Pending:
    """Stands for `numpy.ndarray`, which a pickle first makes empty, and then fills."""

    def __init__(self, *_: object) -> None:
        self.values: Array | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, kind, by_columns, data = state
        self.values = _from_bytes(data, kind, shape, "F" if by_columns else "C")


class _Mapping(dict[Any, Any]):
    """Stands for `OrderedDict`. PyTorch sets an attribute on it."""


def _as_bytes(data: Any, *_: object) -> Any:
    """Pickle protocol 2 stores bytes as text."""
    return data.encode("latin1") if isinstance(data, str) else data


def _from_bytes(data: Any, kind: _Type, shape: Any, order: Any) -> Array:
    return np.frombuffer(_as_bytes(data), kind.dtype).reshape(shape, order=order)


def _dense_tensor(expression: str, names: Any = None) -> Any:
    """Paddle stores a DenseTensor as `eval("data", {"data": array})`."""
    if expression != "data":
        raise _NotAnArray("builtins.eval")
    return names["data"]


def _torch_tensor(storage: Array, offset: int, shape: Any, strides: Any, *_: object) -> Array:
    """NumPy refuses a view that reaches beyond its buffer."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


_STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": _Mapping,
    "_codecs.encode": _as_bytes,
    "builtins.bytes": lambda: b"",
    "builtins.tuple": tuple,
    "builtins.eval": _dense_tensor,
    "numpy.dtype": _Type,
    "numpy.ndarray": _Pending,
    "numpy.core.multiarray._reconstruct": _Pending,
    "numpy.core.multiarray.scalar": lambda kind, data: _from_bytes(data, kind, (), "C").item(),
    "numpy.core.numeric._frombuffer": _from_bytes,
    "torch._utils._rebuild_tensor_v2": _torch_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    **{f"torch.{name}": code for name, code in _TORCH_TYPES.items()},
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if full_name not in _STAND_INS:
            raise _NotAnArray(full_name)
        return _STAND_INS[full_name]


class _TorchUnpickler(_ArrayUnpickler):
    """`torch.save` writes a zip archive: the pickle, and beside it a file for each tensor's storage."""

    def __init__(self, file: IO[bytes], storages: zipfile.Path) -> None:
        super().__init__(file)
        self._read = functools.cache(lambda key: (storages / key).read_bytes())

    def persistent_load(self, saved_id: Any) -> Array:
        _, code, key, *_ = saved_id
        if code not in _TORCH_TYPES.values():
            raise _NotAnArray(f"a storage of the type {code}")
        return np.frombuffer(self._read(key), code)


def read_pickled_arrays(path: Path) -> dict[str, Array]:
    """Return the file's arrays by name. Raise InputError if it is damaged, or would build anything but arrays."""
    try:
        return _arrays_in(_load_torch(path) if path.suffix == ".bin" else _load_paddle(path))
    except _NotAnArray as wanted:
        raise InputError(
            f"{path}: this pickle asks for {str(wanted)[:100]!r}, and a weights file may hold only arrays. Nothing in "
            "it was run. Get the model as model.safetensors, or from a source that you trust."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path}: the weights cannot be read ({type(error).__name__}: {str(error)[:100]}). Fetch the file again, "
            "or save the model as model.safetensors."
        ) from None


def _load_paddle(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


def _load_torch(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        top = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
        with (top / "data.pkl").open("rb") as file:
            return _TorchUnpickler(file, top / "data").load()


def _arrays_in(stored: dict[Any, Any]) -> dict[str, Array]:
    arrays = {}
    for name, value in stored.items():
        value = value[1] if isinstance(value, tuple) else value  # Paddle stores a Tensor as its name and its array
        value = value.values if isinstance(value, _Pending) else value
        if isinstance(value, np.ndarray):
            arrays[str(name)] = value
    for name, whole in stored.get(_SLICED, {}).items():
        arrays[name] = np.concatenate([arrays.pop(part) for part in whole["slices"]]).reshape(whole["OriginShape"])
    return arrays
