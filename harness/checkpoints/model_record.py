"""The record in an exported model's folder: its step, and each file's checksum. It shows if the model is whole."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.models.checksums import file_checksum
from harness.models.config import read_shape
from harness.models.folder import check_weights
from harness.protocol.events import Alive, emit
from harness.runfolder.paths import DamagedRecord, read_as
from netprobe.support.errors import InputError
from netprobe.support.files import write_json

RECORD = ".checksums.json"
RECORD_VERSION = 1
_WEIGHTS = (".safetensors", ".pdparams")


@dataclass(frozen=True)
class ModelRecord:
    version: int
    step: int
    files: dict[str, str]
    """Each file's checksum, by its path in the folder."""


def _checksum(path: Path) -> str:
    return file_checksum(path, lambda: emit(Alive()))


def checksums_of(folder: Path, names: list[str]) -> dict[str, str]:
    return {name: _checksum(folder / name) for name in names}


def write_record(folder: Path, step: int, known: Mapping[str, str] | None = None) -> None:
    """`known` has the checksums of the files that other ranks have written."""
    known, names = known or {}, [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    files = {**known, **checksums_of(folder, [name for name in names if name not in known])}
    write_json(folder / RECORD, asdict(ModelRecord(RECORD_VERSION, step, dict(sorted(files.items())))))


def read_record(folder: Path) -> ModelRecord | None:
    """Earlier releases wrote none."""
    return read_as(ModelRecord, folder / RECORD, RECORD_VERSION)


def find_damage(folder: Path) -> str | None:
    """Say how the folder differs from what was exported. Files that were added do not count. This reads all of it."""
    try:
        record = read_record(folder)
    except DamagedRecord:
        return f"{RECORD} cannot be read"
    if record:
        return _first_changed(folder, record.files)
    try:
        check_weights(folder, read_shape(folder, {}).family)
    except InputError as error:
        return str(error).partition(". ")[0].removeprefix("model.path: ")
    return None


def refuse_damaged_weights(folder: Path) -> None:
    """For an exported model that is given as `model.path`. Its owner may well have edited its other files."""
    fix = f"Export it again. If you have changed it on purpose, remove {folder / RECORD}."
    try:
        record = read_record(folder)
    except DamagedRecord:
        raise InputError(f"model-damaged: {folder / RECORD} cannot be read. {fix}") from None
    files = record.files if record else {}
    weights = {name: each for name, each in files.items() if name.endswith(_WEIGHTS) and "/" not in name}
    if fault := _first_changed(folder, weights):
        raise InputError(f"model-damaged: model.path: {folder} is not what its run wrote: {fault}. {fix}")


def _first_changed(folder: Path, files: dict[str, str]) -> str | None:
    if missing := [name for name in files if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    for name, expected in files.items():
        try:
            if _checksum(folder / name) != expected:
                return f"{name} has a wrong checksum"
        except OSError as error:
            raise InputError(f"{folder / name}: cannot be read: {error.strerror}.") from None
    return None
