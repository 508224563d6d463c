"""`--smoke`: climbs from one card to one node to all nodes, so that a failure's stage says where to look."""

import contextlib
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace

from harness import planning
from harness.agent.outcome import Outcome
from harness.agent.workers.children import Child
from harness.agent.workers.environment import Group
from harness.agent.workloads.workload import Round, Workload
from harness.planning.installation import check_protobuf, pip_line
from harness.protocol.events import Event, Measure
from harness.protocol.job import Shape
from netprobe.observe.host import paddle_version
from netprobe.probe.reservations import Reservations
from netprobe.records.findings import name_nodes
from netprobe.records.inventory import Cards
from netprobe.support.errors import InputError
from netprobe.support.terminal import paint, table

STAGE_DEADLINE_S = 180.0
SLOW = 1 / 3
"""Of the other nodes' figure."""
_NODE_LINK = "link to the next node"


@dataclass(frozen=True)
class _Measures:
    all: list[Measure] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    rows: list[list[str]]
    warnings: list[str]


class SmokeWorkload(Workload):
    def check(self, shape: Shape, cards: Cards) -> list[str]:
        if not paddle_version(sys.path):
            raise InputError(f"--smoke needs Paddle, which is not installed. Run:\n  {pip_line(shape.device)}")
        check_protobuf()
        planning.check_worker_count(self._recipe.parallel, shape)
        return []

    async def run(self, current: Round) -> Outcome:
        shape, console, passed = current.job.shape, self._console, paint("passed", "ok", self._console.colour)
        is_needed = {"one card": True, "one node": shape.nproc_per_node > 1, "all nodes": shape.nnodes > 1}
        for stage in (name for name, needed in is_needed.items() if needed):
            outcome, measures = await self._run_stage(current, stage)
            if failure := outcome.failure:
                message = f"the smoke test failed at the stage `{stage}`: {failure.message}"
                return Outcome(replace(failure, message=message))
            if outcome.stop_code:
                return outcome
            summary = await current.session.agree(
                "measures", measures, Summary, lambda n: summarise([m.all for m in n])
            )
            console.say(f"\n{stage}: {passed}, with a tiny training step\n{table(summary.rows)}")
            for warning in summary.warnings:
                console.warn(f"at the stage `{stage}`, {warning}")
        if spares := current.membership.spares:
            console.say(f"info [not-checked] {name_nodes(spares)}: a spare takes part only in the preflight")
        console.say(f"\n{paint('smoke test passed', 'ok', console.colour)}")
        return Outcome()

    async def _run_stage(self, current: Round, stage: str) -> tuple[Outcome, _Measures]:
        launcher, job = self._launcher, current.job
        path, nproc, measures = launcher.scratch / "smoke.json", job.shape.nproc_per_node, _Measures()
        path.write_text(job.as_json(), encoding="utf-8")
        command = [sys.executable, "-m", "harness.training.smoke", str(path)]
        rules = replace(self._built_in_rules(job), stops_together=True, deadline_s=STAGE_DEADLINE_S)

        def note(child: Child, event: Event) -> None:
            if isinstance(event, Measure):
                measures.all.append(event)

        attempt = await current.new_attempt(rules)
        async with launcher.open_store(current.preflight, current.membership, nproc, command) as store:
            with contextlib.closing(Reservations()) as reservations:
                address, endpoint = store.group.addresses[job.node_rank], f"127.0.0.1:{reservations.take()}"
                alone = Group([address], 0, nproc if stage == "one node" else 1, endpoint, endpoint, 0)
                group = store.group if stage == "all nodes" else alone
                workers = launcher.make_workers(job, current.preflight.exports, command, group, restarts=0)
                return await attempt.run(workers, note, store.cut), measures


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
