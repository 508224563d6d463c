"""Read the card driver's lines in a kernel log, and add what they say to a failure."""

import re
from dataclasses import dataclass, field, replace

from harness.diagnosis.failure import Failure
from harness.diagnosis.signatures import match_signature

_NATIVE_ERRORS = ("RuntimeError", "OSError", "SystemError", "ValueError")
"""The exceptions that the frameworks raise for an error of the card's runtime."""
_SHOWN_LINES = 6


@dataclass(frozen=True)
class CardFault:
    """What a node's kernel log has said about one card."""

    card: str
    """The card's name in messages. Empty if the lines do not say which card they mean."""
    lines: list[str] = field(default_factory=list)
    node: int = 0
    hostname: str = ""


def bus_id_in(line: str) -> str | None:
    """Return the PCI address in a driver's line. It lacks the function, such as `.0`."""
    found = re.search(r"\(PCI:([0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})", line)
    return found[1].lower() if found else None


def is_fault(line: str) -> bool:
    known = match_signature(line) if re.search(r"KLRM|Xid|c2c port", line) else None
    return bool(known and known.code == "device-error")


def with_card_faults(failure: Failure, faults: list[CardFault]) -> Failure:
    """Name the card in a failure of a card. Make a vague failure, such as a hang, a `device-error`.

    Other nodes' faults count only if no node is to blame, because a card that waits for a dead rank may time out too.
    """
    anywhere = failure.node is None or failure.follow_on
    faults = [fault for fault in faults if anywhere or fault.node == failure.node]
    if not faults or not (known := match_signature(faults[0].lines[0])):
        return failure
    fault = faults[0]
    log = [*failure.log, *(f"kernel: {line}" for line in fault.lines[:_SHOWN_LINES])]
    seen = f"the kernel log reports a fault of {fault.card or 'a card'}"
    if failure.code in ("device-error", "xpu-dead") or not (fault.card and _is_vague(failure)):
        return replace(failure, message=f"{failure.message}; {seen}", log=log)
    blamed = replace(failure, code=known.code, fix=known.fix, retry=known.retry, echo=False, log=log)
    if fault.node != failure.node:
        blamed = replace(blamed, node=fault.node, rank=None, hostname=fault.hostname)
    return replace(blamed, message=f"{known.meaning}: {seen}. What the workers showed: {failure.message}")


def _is_vague(failure: Failure) -> bool:
    if failure.follow_on or failure.code == "worker-hang" or failure.signal in ("SIGSEGV", "SIGABRT"):
        return True
    exception = failure.exception or _NATIVE_ERRORS[0]
    return failure.code == "worker-error" and failure.retry and exception.startswith(_NATIVE_ERRORS)
