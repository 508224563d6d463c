"""What an agent runs: a user's command, the built-in trainer, the smoke test, or only the preflight."""

from harness.agent.options import Options
from harness.agent.workloads.workload import PreflightOnly, Workload
from harness.recipe.schema import Recipe


def choose_workload(recipe: Recipe, options: Options) -> type[Workload]:
    """This is the only place that asks which kind of job it is. Each kind is imported only if it is used."""
    if options.mode == "preflight-only":
        return PreflightOnly
    if options.mode == "smoke":
        from harness.agent.workloads.smoke import SmokeWorkload

        return SmokeWorkload
    if recipe.command:
        from harness.agent.workloads.command import CommandWorkload

        return CommandWorkload
    from harness.agent.workloads.trainer import TrainerWorkload

    return TrainerWorkload
