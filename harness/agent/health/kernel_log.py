"""After a failure, look in the kernel's log for faults of this node's cards. Many containers may not read that log."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from harness.diagnosis.failure import Failure
from harness.diagnosis.kernel_faults import CardFault, bus_id_in, is_fault, with_card_faults
from netprobe.control.session import Session
from netprobe.records.inventory import Card
from netprobe.support.host_name import host_name
from netprobe.support.terminal import printable
from netprobe.support.waiting import in_thread, run_program

DMESG_TIMEOUT_S = 5.0
_RECORD_BYTES = 2**13
_MOST_READS = 200_000
_LINES_KEPT = 6


@dataclass(frozen=True)
class _Offer:
    faults: list[CardFault]


class KernelLog:
    """Call `start` before the workers start. Faults that are in the log by then belong to earlier jobs."""

    def __init__(self, cards: list[Card], node_rank: int, sysroot: Path | None = None) -> None:
        self._cards, self._node_rank = cards, node_rank
        self._device = (sysroot or Path("/")) / "dev/kmsg"
        self._earlier: set[str] | None = None

    async def start(self) -> None:
        lines = await self._fault_lines() if self._cards else None
        self._earlier = None if lines is None else set(lines)

    async def faults(self) -> list[CardFault]:
        """Return the new faults of this job's cards. Those that name no card come last."""
        if self._earlier is None:
            return []
        by_bus_id: dict[str | None, list[str]] = {}
        for line in await self._fault_lines() or []:
            if line not in self._earlier:
                by_bus_id.setdefault(bus_id_in(line), []).append(printable(_message(line))[:400])
        names: dict[str | None, str] = {card.bus_id.lower().partition(".")[0]: card.label for card in self._cards}
        if "" in names:  # a container that has only some of the host's cards may not know which
            names = {each: f"the card {each}, which may be this job's" for each in by_bus_id if each} | names
        ours = [bus_id for bus_id in by_bus_id if bus_id in names] + ([None] if None in by_bus_id else [])
        return [
            CardFault(names.get(each, ""), by_bus_id[each][:_LINES_KEPT], self._node_rank, host_name()) for each in ours
        ]

    async def explain(self, session: Session, failure: Failure) -> Failure:
        """Return the job's failure with what all nodes' kernel logs add to it. Every node must call this."""

        def on_node_0(offers: list[_Offer]) -> Failure:
            faults = [fault for offer in offers for fault in offer.faults]
            return with_card_faults(failure, sorted(faults, key=lambda fault: not fault.card))

        return await session.agree("kernel log", _Offer(await self.faults()), Failure, on_node_0)

    async def _fault_lines(self) -> list[str] | None:
        """Return None if the log cannot be read. Each line has the kernel's time stamp, so no two are alike."""
        try:
            text = await in_thread(_read_device, self._device)
        except OSError:
            status, text = await run_program(["dmesg"], DMESG_TIMEOUT_S)
            if status != 0:
                return None
        return await in_thread(lambda: list(filter(is_fault, text.splitlines())))


def _read_device(path: Path) -> str:
    """Each read of /dev/kmsg gives one record, and it does not take the record away from other readers."""
    records, descriptor = [], os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with contextlib.suppress(BlockingIOError):  # the end
            for _ in range(_MOST_READS):
                with contextlib.suppress(BrokenPipeError):  # this record has just been overwritten
                    if not (record := os.read(descriptor, _RECORD_BYTES)):
                        break
                    records.append(record)
    finally:
        os.close(descriptor)
    return b"".join(records).decode(errors="replace")


def _message(line: str) -> str:
    """Remove the header of a record of /dev/kmsg: `priority,number,time,flags;`."""
    header, separator, message = line.partition(";")
    return message if separator and header[:1].isdigit() and " " not in header else line
