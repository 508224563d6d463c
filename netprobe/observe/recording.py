"""Save the files that the inventory reads (`--record DIR`), and read them back (`--sysroot DIR`)."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from netprobe.observe.sysfs import read
from netprobe.observe.xpu_smi import CARD_LIST, SmiOutput
from netprobe.records.inventory import Nic
from netprobe.support.decoding import ProtocolError, decode
from netprobe.support.errors import InputError
from netprobe.support.files import write_json

RECORDING_VERSION = 1
_INDEX = "recording.json"
_PATTERNS = (
    "dev/xpu*",
    "dev/infiniband/*",
    "proc/kunlun",
    "proc/kunlun/version",
    "proc/kunlun/dev*/info",
    "proc/self/limits",
    "proc/self/status",
    "sys/module/kunlun",
    *(f"sys/bus/pci/devices/*/{name}" for name in ("vendor", "device", "class", "numa_node")),
    *(f"sys/class/infiniband/*/{name}" for name in ("parent", "device/numa_node", "device/net/*")),
    "sys/class/infiniband/*/device/infiniband_verbs/*",
    *(f"sys/class/infiniband/*/ports/*/{name}" for name in ("state", "link_layer", "rate", "gids/*")),
    "sys/class/infiniband/*/ports/*/gid_attrs/types/*",
    "sys/class/infiniband_verbs/*/ibdev",
    *(f"sys/class/net/*/{name}" for name in ("dev_port", "lower_*", "device/infiniband/*")),
)
_PRIVATE_VALUE = re.compile(r"^(\s*(?:Serial Number|DeviceSN|Name)\s*:[ \t]*)\S.*$", re.M)
_SERIAL_IN_LIST = re.compile(r"^(\S+:\S+\s+\S+\s+\S+\s+)\S+", re.M)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


@dataclass(frozen=True)
class Recording:
    """What a recording holds besides its copies of files."""

    version: int
    nics: list[Nic]
    smi: SmiOutput
    env: dict[str, str] = field(default_factory=dict)
    """The variables that decide cards and rails."""


def save_recording(folder: Path, root: Path, nics: list[Nic], smi: SmiOutput, env: Mapping[str, str]) -> None:
    """Copy the inventory's inputs into an empty folder, without serial numbers and process names."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"--record: {folder} is not empty; name a new folder")
        for pattern in _PATTERNS:
            for path in root.glob(pattern):
                _copy(root.resolve(), path.relative_to(root), folder)
        recording = Recording(RECORDING_VERSION, nics, _without_serial_numbers(smi), dict(env))
        write_json(folder / _INDEX, json.loads(json.dumps(recording, default=vars)))
    except OSError as error:
        raise InputError(f"--record: cannot write {error.filename or folder}: {error.strerror}") from None


def load_recording(folder: Path) -> Recording | None:
    """Read a recording's index file. Return None if the folder has none and is only a tree of files."""
    path = folder / _INDEX
    if not path.exists():
        return None
    try:
        recording = decode(Recording, json.loads(path.read_bytes()))
    except (OSError, ValueError, ProtocolError) as error:
        raise InputError(f"--sysroot: {path} cannot be read ({error}); record the host again") from None
    if recording.version > RECORDING_VERSION:
        raise InputError(f"--sysroot: {path} has the newer format {recording.version}; upgrade fleet-harness")
    return recording


def _copy(root: Path, relative: Path, folder: Path) -> None:
    """Copy one file or empty folder, and each link on the way to it: links show where a device sits on the PCI bus."""
    here = Path()
    for part in relative.parts:
        (folder / here).mkdir(parents=True, exist_ok=True)
        here /= part
        if (root / here).is_symlink() and here != Path("proc/self"):
            target = (root / here).resolve()
            if not target.is_relative_to(root):
                return
            if not (folder / here).is_symlink():
                (folder / here).symlink_to(os.path.relpath(target, root / here.parent))
            here = target.relative_to(root)
    (folder / here).parent.mkdir(parents=True, exist_ok=True)
    if (root / here).is_dir():
        (folder / here).mkdir(exist_ok=True)
    else:
        text = "" if relative.parts[0] == "dev" else read(root / here)  # a device node is never opened
        (folder / here).write_text(_PRIVATE_VALUE.sub(r"\1removed", text) + "\n", encoding="utf-8")


def _without_serial_numbers(smi: SmiOutput) -> SmiOutput:
    """Remove serial numbers and process names. Replace UUIDs with numbers, so that two outputs still match."""
    numbers: dict[str, int] = {}

    def numbered(uuid: re.Match[str]) -> str:
        return f"00000000-0000-0000-0000-{numbers.setdefault(uuid[0], len(numbers)):012d}"

    texts = {query: _UUID.sub(numbered, _PRIVATE_VALUE.sub(r"\1removed", text)) for query, text in smi.texts.items()}
    if CARD_LIST in texts:
        texts[CARD_LIST] = _SERIAL_IN_LIST.sub(r"\1removed", texts[CARD_LIST])
    return replace(smi, texts=texts)
