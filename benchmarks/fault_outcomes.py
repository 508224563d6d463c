"""From what a launcher's nodes did to a cell of the fault matrix, and from the cells to its tables."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from benchmarks.launchers import collective_times

LAUNCHERS = ("paddle.distributed.launch", "torchrun", "harness")
Kind = Literal["trains", "names the cause", "misleads", "hangs"]
KINDS = get_args(Kind)
"""Best first."""
# A warning that an error follows later is not the explanation of that error.
_WARNING = re.compile(r"^warning \[.*\n  fix: .*|^(\[rank\d+\]:)?\[W\d{4} .*|^.*\b(WARNING|UserWarning)\b.*", re.M)


class NodeEnd(NamedTuple):
    exit_code: int | None
    output: str


@dataclass(frozen=True)
class FaultOutcome:
    kind: Kind
    seconds: float = 0.0
    note: str = ""
    false_alarm: bool = False

    def __str__(self) -> str:
        took = "" if self.kind == "hangs" else f", {self.seconds:.0f} s"
        return self.kind + took + f" ({self.note})" * bool(self.note) + ", **false alarm**" * self.false_alarm


Row = tuple[str, list[FaultOutcome]]
"""A case's name, and the outcome of each launcher."""


def judge(cause: str | None, nodes: list[NodeEnd], started: float, ended: float) -> FaultOutcome:
    """`cause` is the pattern of an error that names it, and None for a healthy cluster."""
    if all(node.exit_code == 0 and collective_times(node.output) for node in nodes):
        alarm = cause is None and any(re.search(r"^warning \[", node.output, re.M) for node in nodes)
        return FaultOutcome("trains", max(collective_times(node.output)[0] for node in nodes) - started, "", alarm)
    failed = [node for node in nodes if node.exit_code]
    naming = sum(bool(cause and re.search(cause, _WARNING.sub("", node.output))) for node in failed)
    share = f"{naming} of {len(nodes)} nodes"
    if any(node.exit_code is None for node in nodes):
        return FaultOutcome("hangs", note=f"{share} names it" if naming == 1 else f"{share} name it" if naming else "")
    if naming:
        return FaultOutcome("names the cause", ended - started, f"on {share}" if naming < len(nodes) else "")
    return FaultOutcome("misleads", ended - started, false_alarm=cause is None)


def loses(outcomes: list[FaultOutcome]) -> bool:
    """Whether another launcher has a better outcome than the harness, or the same in clearly less time."""
    *others, ours = outcomes
    return any(
        KINDS.index(other.kind) < KINDS.index(ours.kind)
        or (other.kind == ours.kind != "hangs" and other.seconds + 1 < ours.seconds)
        for other in others
    )


def table(title: str, rows: list[Row]) -> str:
    lines = [f"| {title} | {' | '.join(LAUNCHERS)} |", "|---|---|---|---|"]
    for name, outcomes in rows:
        lines.append(f"| {name} | {' | '.join(map(str, outcomes))}{' **(loses)**' * loses(outcomes)} |")
    return "\n".join(lines)


def summary(faulty: list[Row], healthy: list[Row]) -> str:
    columns = range(len(LAUNCHERS))
    counts = [Counter(outcomes[column].kind for _, outcomes in faulty) for column in columns]
    alarms = [sum(outcomes[column].false_alarm for _, outcomes in healthy) for column in columns]
    lines = [f"| of {len(faulty)} faults | {' | '.join(LAUNCHERS)} |", "|---|---|---|---|"]
    lines += [f"| {kind} | {' | '.join(str(count[kind]) for count in counts)} |" for kind in KINDS]
    return "\n".join([*lines, f"| false alarms on {len(healthy)} healthy clusters | {' | '.join(map(str, alarms))} |"])
