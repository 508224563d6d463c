"""A user's own script as the workload."""

import os
import shutil
from dataclasses import dataclass, replace

from harness.agent.attempt import Rules
from harness.agent.health import card_test
from harness.agent.outcome import Outcome
from harness.agent.workers.environment import cards_per_process, visible_cards
from harness.agent.workloads.launchers import launcher_warnings
from harness.agent.workloads.workload import Round, TrainingWorkload
from harness.diagnosis.failure import Failure
from harness.protocol.job import Shape
from harness.recipe.training import Parallel
from harness.runfolder.state import COMMAND_IDENTITY
from netprobe.control.session import EXCHANGE_TIMEOUT_S
from netprobe.observe.host import has_xpu_paddle
from netprobe.records.inventory import Cards
from netprobe.support.errors import InputError
from netprobe.support.host_name import host_name


@dataclass(frozen=True)
class _TestedCards:
    failure: Failure | None


class CommandWorkload(TrainingWorkload):
    @property
    def _command(self) -> list[str]:
        assert self._recipe.command
        return self._recipe.command

    def identity(self) -> dict[str, str]:
        return COMMAND_IDENTITY

    def is_finished(self) -> bool:
        self._record.known_states()
        return False  # only the script knows

    def check(self, shape: Shape, cards: Cards) -> list[str]:
        program, env = self._command[0], self._launcher.env
        if not shutil.which(program, path=env.get("PATH")):
            raise InputError(f"command: {program} is not a program on the PATH, nor an executable file")
        for script in self._command[1:2]:
            if script.endswith((".py", ".sh")) and not script.startswith("-") and not os.path.exists(script):
                raise InputError(
                    f"command: {script} does not exist; paths start at the recipe or the working directory"
                )
        cards_per_process(len(cards.visible or visible_cards(env)), shape.nproc_per_node)
        if self._recipe.parallel != Parallel():
            from harness import planning  # most scripts start without this import

            planning.check_worker_count(self._recipe.parallel, shape)
        return launcher_warnings(self._command)

    async def run(self, current: Round) -> Outcome:
        job, recovery = current.job, self._recipe.recovery
        if job.shape.device == "xpu" and (failure := await self._test_cards_on_all_nodes(current)):
            return Outcome(failure)
        self._record.record_start(job)
        self._announce_start(job)
        on_cpu, learns = job.shape.device == "cpu", recovery.hang_timeout == "auto"
        rules = Rules(on_cpu, recovery.hang_limit_s, recovery.stop_timeout, is_script=True, learns_hang_limit=learns)
        return await self._supervise(current, self._command, rules, [], share_cards=True)

    async def _test_cards_on_all_nodes(self, current: Round) -> Failure | None:
        own = _TestedCards(await current.session.unless_ended(self._test_cards(current)))

        def first_failure(nodes: list[_TestedCards]) -> _TestedCards:
            return next((node for node in nodes if node.failure), own)

        longest_s = card_test.IMPORT_TIMEOUT_S + card_test.TIMEOUT_S + EXCHANGE_TIMEOUT_S
        return (await current.session.agree("card test", own, _TestedCards, first_failure, longest_s)).failure

    async def _test_cards(self, current: Round) -> Failure | None:
        if not (cards := self._cards_to_test(current)):
            return None
        python, search_path = await self._launcher.find_python(self._command)
        if not has_xpu_paddle(search_path):
            self._say_cards_not_tested("the test needs an XPU build of Paddle, and the command's Python has none")
            return None
        env = self._launcher.node_environment(current.preflight.exports, current.job)
        limit_s = card_test.timeout_s(self._recipe.recovery.hang_limit_s)
        failure = await card_test.run_in_processes(
            python, env, cards, limit_s, self._console.redactor, self._say_cards_not_tested
        )
        return failure and replace(failure, node=self._writer.node_rank, hostname=host_name())
