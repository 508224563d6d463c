"""What a user's command and the built-in trainer have in common: both are a run, which restarts after a failure."""

from dataclasses import replace

from harness.agent.attempt import Rules
from harness.agent.outcome import Outcome
from harness.agent.progress import ProgressReporter
from harness.agent.workloads.workload import Round, Workload
from harness.protocol.job import Job
from netprobe.records.inventory import Card
from netprobe.render import render_findings, render_verdict
from netprobe.report import Report
from netprobe.support.terminal import paint


class TrainingWorkload(Workload):
    recovers = True
    _progress: ProgressReporter | None = None
    """Of the latest attempt."""

    def describe_preflight(self, report: Report) -> str:
        colour, env = self._console.colour, next(n.env for n in report.nodes if n.rank == self._writer.node_rank)
        chosen = " ".join(f"{name}={env[name]}" for name in ("BKCL_SOCKET_IFNAME", "BKCL_RDMA_NICS") if name in env)
        lines = [render_findings(report.findings, colour), f"{render_verdict(report, colour)}; {chosen}"]
        return "\n".join(filter(None, lines))

    def describe_success(self) -> str:
        return paint("done", "ok", self._console.colour)

    def _announce_start(self, job: Job) -> None:
        shape, logs = job.shape, self._writer.folder.node(self._writer.node_rank)
        resuming = f", resuming from checkpoint-{job.resume_step}" if job.resume_step else ""
        workers = f"{shape.world_size} worker{'s' if shape.world_size > 1 else ''} on {shape.device.upper()}"
        self._console.say(f"starting {workers}{resuming}; logs are in {logs}")

    async def _supervise(
        self, current: Round, command: list[str], rules: Rules, cards_to_test: list[Card], *, share_cards: bool
    ) -> Outcome:
        """Run `command` as this node's workers, for one attempt."""
        launcher, preflight, job = self._launcher, current.preflight, current.job
        recovery, cluster = job.recipe.recovery, job.recipe.cluster
        rules = replace(rules, forgive_after_s=recovery.forgive_after, storage_timeout_s=cluster.join_timeout)
        attempt = await current.new_attempt(rules)
        async with launcher.open_store(preflight, current.membership, job.shape.nproc_per_node, command) as store:
            restarts = self._record.history.restarts
            workers = launcher.make_workers(
                job, preflight.exports, command, store.group, restarts, share_cards=share_cards
            )
            for worker, card in zip(workers, cards_to_test, strict=False):
                worker.card = card
            self._progress = ProgressReporter(self._console, self._writer, workers[0].rank, current.on_checkpoint)
            return await attempt.run(workers, self._progress, store.cut)
