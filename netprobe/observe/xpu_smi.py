"""What Kunlunxin's `xpu-smi` adds to sysfs: numbering, health and topology. It may be absent, or hang."""

import asyncio
import re
import shlex
import shutil
from dataclasses import dataclass, field

from netprobe.terminal import printable
from netprobe.waiting import run_program

TIMEOUT_S = 5.0
_DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 3, "SYS": 4}


@dataclass(frozen=True)
class Smi:
    indexes: dict[str, int] = field(default_factory=dict)
    used_mib: dict[str, int] = field(default_factory=dict)
    uncorrected_errors: dict[str, int] = field(default_factory=dict)
    distances: dict[int, dict[str, int]] = field(default_factory=dict)
    driver: str | None = None
    failure: str | None = None


async def ask_xpu_smi() -> Smi:
    program = shutil.which("xpu-smi") or shutil.which("xpu_smi")
    if not program:
        return Smi(failure="xpu-smi is not installed")
    calls = (run_program([program, *flags], TIMEOUT_S) for flags in (["-m"], ["-q"], ["topo", "-m"]))
    (code, machine), (_, query), (_, topology) = await asyncio.gather(*calls)
    indexes, used_mib = parse_machine_readable(machine)
    driver = re.search(r"^Driver Version\s*: (\S+)", query, re.M)
    errors = parse_uncorrected_errors(query)
    failure = None
    if not indexes:
        failure = machine if code is None else "`xpu-smi -m` printed no Kunlunxin card"
    elif not errors:
        failure = "`xpu-smi -q` printed no ECC counters"
    return Smi(indexes, used_mib, errors, parse_topology(topology), driver[1] if driver else None, failure)


def sysfs_bus_id(text: str) -> str | None:
    """`00000000:A3:00.0` is `0000:a3:00.0`."""
    match = re.search(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


def parse_machine_readable(text: str) -> tuple[dict[str, int], dict[str, int]]:
    """The index and the used memory of each card, by bus id."""
    indexes, used_mib = {}, {}
    for line in printable(text).splitlines():
        try:
            fields = shlex.split(line)
            if bus_id := sysfs_bus_id(fields[0]):
                indexes[bus_id], used_mib[bus_id] = int(fields[2]), int(fields[17])
        except (ValueError, IndexError):
            continue
    return indexes, used_mib


def parse_uncorrected_errors(text: str) -> dict[str, int]:
    """Only the volatile count: the aggregate one includes errors that a reset has dealt with."""
    errors, bus_id, section = {}, None, ""
    for line in printable(text).splitlines():
        key, separator, value = (part.strip() for part in line.partition(" : "))
        if line.startswith("XPU ") and not separator:
            bus_id = sysfs_bus_id(line)
        elif not separator:
            section = key
        elif bus_id and (section, key) == ("Volatile", "DRAM Uncorrectable") and value.isdecimal():
            errors[bus_id] = int(value)
    return errors


def parse_topology(text: str) -> dict[int, dict[str, int]]:
    """Each card's distance to each RDMA device."""
    text = printable(text)
    legend = dict(re.findall(r"^\s*(NIC[0-9]+):\s*(\S+)", text, re.M))
    header: list[str] = []
    distances = {}
    for cells in map(str.split, text.splitlines()):
        if not cells or not re.fullmatch(r"XPU[0-9]+", cells[0]):
            continue
        if not header:
            header = cells
            continue
        distances[int(cells[0][3:])] = {
            legend.get(column, column): _DISTANCES[cell]
            for column, cell in zip(header, cells[1:], strict=False)
            if cell in _DISTANCES and not column.startswith("XPU")
        }
    return distances
