"""`--smoke`: climbs from one card to one node to all nodes, so that a failure's stage says where to look."""

import contextlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.agent.attempt import Attempt, Outcome, Rules
from harness.agent.context import Context
from harness.agent.workers.children import Child, Event
from harness.agent.workers.environment import Group
from harness.agent.workers.launch import make_workers, open_store
from harness.protocol.job import Job
from netprobe.control.session import Session
from netprobe.preflight import Result
from netprobe.probe.reservations import Reservations
from netprobe.records.findings import name_nodes
from netprobe.support.terminal import paint, table

STAGE_DEADLINE_S = 180.0
SLOW = 1 / 3
"""Of the other nodes' figure."""
_NODE_LINK = "link to the next node"


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    unit: str


@dataclass(frozen=True)
class _Measures:
    all: list[Measure] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    rows: list[list[str]]
    warnings: list[str]


async def run_smoke_test(
    context: Context, session: Session, result: Result, job: Job, new_attempt: Callable[[Rules], Attempt]
) -> Outcome:
    shape, recovery, console = job.shape, job.recipe.recovery, context.console
    path = Path(context.scratch.name, "smoke.json")
    path.write_text(job.as_json(), encoding="utf-8")
    command = [sys.executable, "-m", "harness.training.smoke", str(path)]
    rules = Rules(True, shape.device == "cpu", recovery.hang_timeout, recovery.stop_timeout, STAGE_DEADLINE_S)
    nproc, address = shape.nproc_per_node, result.verdict.assignments[job.node_rank].address
    measures: list[Measure] = []

    def note(child: Child, event: Event) -> None:
        if event.get("event") == "measure":
            measures.append(Measure(event["name"], event["value"], event["unit"]))

    for stage in ["one card", *["one node"] * (nproc > 1), *["all nodes"] * (shape.nnodes > 1)]:
        attempt = new_attempt(rules)
        await session.agree("stage", True, bool, all)
        measures.clear()
        async with open_store(context, result, nproc, command) as store:
            with contextlib.closing(Reservations()) as reservations:
                endpoint = f"127.0.0.1:{reservations.take()}"
                alone = Group([address], 0, nproc if stage == "one node" else 1, endpoint, endpoint, 0)
                group = store.group if stage == "all nodes" else alone
                places = [group.variables(local_rank % group.nproc_per_node) for local_rank in range(nproc)]
                outcome = await attempt.run(make_workers(context, result, shape, command, places), note, store.cut)
        if failure := outcome.failure:
            return Outcome(replace(failure, message=f"the smoke test failed at the stage `{stage}`: {failure.message}"))
        if outcome.stop_code:
            return outcome
        summary = await session.agree("measures", _Measures(measures), Summary, lambda n: summarise([m.all for m in n]))
        console.say(
            f"\n{stage}: {paint('passed', 'ok', console.colour)}, with a tiny training step\n{table(summary.rows)}"
        )
        for warning in summary.warnings:
            console.warn(f"at the stage `{stage}`, {warning}")
    console.say(f"\n{paint('smoke test passed', 'ok', console.colour)}")
    return Outcome()


def summarise(nodes: list[list[Measure]]) -> Summary:
    """A node is as fast as its slowest worker."""
    by_test: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for node, measures in enumerate(nodes):
        for measure in measures:
            values = by_test[measure.name, measure.unit]
            values[node] = min(values.get(node, measure.value), measure.value)
    rows, warnings = [["", "median", "slowest"]], []
    for (name, unit), values in by_test.items():
        typical, slowest = statistics.median_high(values.values()), min(values, key=values.__getitem__)
        rows.append([f"  {name}", f"{typical:.3g} {unit}", f"{values[slowest]:.3g} {unit} on node {slowest}"])
        if name == _NODE_LINK:  # one slow node slows two links, which may be most of them
            typical = max(values.values())
        slow = [node for node, value in values.items() if value < typical * SLOW]
        if name == _NODE_LINK:
            between = [node for node in slow if (node - 1) % len(nodes) in slow]
            slow = between or sorted({*slow, *((node + 1) % len(nodes) for node in slow)})
        # In a collective across nodes everyone waits for the slowest, so only the links can name it.
        if slow and (name == _NODE_LINK or all(test != _NODE_LINK for test, _ in by_test)):
            warnings.append(f"slow: {name_nodes(slow)}, {name} {values[slowest]:.3g} {unit} against {typical:.3g}")
    return Summary(rows, warnings)
