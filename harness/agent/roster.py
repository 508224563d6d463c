"""What one agent knows of who trains and who stands by. Node 0's roster decides, with the rules of `lineup.py`."""

import math
from dataclasses import dataclass, replace

from harness.agent.console import Console
from harness.agent.lineup import Lineup, Reserve
from harness.agent.restart_policy import Decision
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe
from harness.runfolder.status import STATUS_EVERY_S
from harness.runfolder.writer import Writer
from netprobe.control.membership import Membership, Seating, Standing
from netprobe.control.place import Place
from netprobe.control.session import Session
from netprobe.records.findings import name_nodes
from netprobe.support.decoding import decode
from netprobe.support.waiting import first_of

_PREPARED = "prepared"
"""The heartbeat's status of a node that stands by, and has its model and data."""


@dataclass(frozen=True)
class JobEnd:
    """What node 0 tells the nodes that stand by when the job is over."""

    exit_code: int
    failure_text: str


class Roster:
    def __init__(self, recipe: Recipe, place: Place, recovers: bool, writer: Writer, console: Console) -> None:
        """Without `recovers`, as in a test of the cluster, all nodes must be there and none is replaced."""
        self._recipe, self._rank, self._writer, self._console = recipe, place.rank, writer, console
        self._recovers = recovers and recipe.cluster.is_elastic
        patience_s = recipe.recovery.shrink_after if recovers else math.inf
        self._lineup = Lineup(place.nnodes, [place.nnodes - recipe.cluster.spares], patience_s)
        self.membership = Membership(0, [])
        self.standing: Standing = "fit"

    @property
    def seating(self) -> Seating | None:
        if not self._recipe.cluster.is_elastic:
            return None
        return lambda arrivals: self._lineup.seat(arrivals, self.membership.training)

    def plan(self, shape: Shape, resumes: bool) -> None:
        """Work out on how many nodes the job can train. Raise InputError if the recipe asks for the impossible."""
        if self._recovers:
            from harness import planning  # most scripts start without this import

            self._lineup = replace(self._lineup, counts=planning.node_counts(self._recipe, shape), resumes=resumes)

    def next_membership(self, generation: int, seated: list[int], standing_by: list[int]) -> Membership:
        """Decide, on node 0, which of the nodes that passed the preflight train."""
        training = self._lineup.training(seated)
        return self.membership.followed_by(generation, training, sorted({*seated, *standing_by} - set(training)))

    def note(self, decision: Decision) -> None:
        """Take in a decision that changes the nodes."""
        if decision.node == self._rank:
            self.standing = decision.standing
        texts = {
            "replace": f"a spare takes the place of node {decision.node}",
            "shrink": f"the job goes on without node {decision.node}",
        }
        self._console.say(texts.get(decision.action, "a node is back, so the job grows"))

    def adopt(self, membership: Membership, session: Session) -> None:
        before, self.membership = self.membership, membership
        session.reseat(sorted(membership.training))
        if not self._recipe.cluster.is_elastic or before.training == membership.training:
            return
        training, spares, full = membership.training, membership.spares, self._lineup.counts[0]
        text = f"training on {name_nodes(training)}" + (f"; standing by: {name_nodes(spares)}" if spares else "")
        if absent := set(range(self._lineup.nnodes)) - {*training, *spares}:
            text += f"; absent: {name_nodes(absent)}"
        if len(training) < full:
            text = f"warning: the job has shrunk to {len(training)} of {full} nodes, and is slower; {text}"
        self._console.say(text)
        self._writer.timeline("membership", training=training, spares=spares, message=text)

    def reserve(self, session: Session, *, prepared_only: bool = False) -> Reserve:
        """Only node 0 knows this. On other nodes it is empty."""
        if not (self._recovers and session.hub):
            return Reserve()
        standing_by = {
            rank: standing
            for rank, (standing, status) in session.hub.standing_by().items()
            if status == _PREPARED or not prepared_only
        }
        return self._lineup.reserve(len(session.seated), standing_by)

    def say_what_follows_a_loss(self) -> None:
        if self._recovers and self._recipe.cluster.min_nodes:
            wait_s = self._recipe.recovery.shrink_after
            self._console.say(f"if no node takes its place in {wait_s:g} s, the job goes on with fewer nodes")

    async def stand_by(self, session: Session) -> None:
        """Wait until the session ends. The job then either regroups or is over."""
        role = "takes no more part in training" if self.standing == "unfit" else "stands by"
        self._console.say(f"node {self._rank} {role}")
        session.status = _PREPARED
        while not session.ended.done():
            self._writer.status("left out" if self.standing == "unfit" else "standing by")
            await first_of(session.ended, timeout_s=STATUS_EVERY_S)

    @staticmethod
    def job_end(session: Session) -> JobEnd | None:
        return None if session.job_end is None else decode(JobEnd, session.job_end)
