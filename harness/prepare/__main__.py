"""`python -m harness.prepare JOB.json [--dry-run]`, which each node's agent starts before it joins the others."""

import sys

from harness.models.downloading import HubUnavailable
from harness.protocol.events import Fatal, PreparationDone, emit
from harness.protocol.job import Job
from netprobe.support.errors import Exit, InputError
from netprobe.support.terminal import show
from netprobe.support.usage import Parser, exit_with


def main(arguments: list[str]) -> int:
    parser = Parser("python -m harness.prepare", "Fetches a job's model and tokenises its data.")
    parser.add_argument("job", help="the job's description, as the agent writes it")
    parser.add_argument("--dry-run", action="store_true", help="print the plan; use no network and keep nothing")
    flags = parser.parse_args(arguments)
    job = Job.read(flags.job)
    try:
        if flags.dry_run:
            from harness.prepare.plan import describe_plan

            show(describe_plan(job), end="")
        else:
            from harness.prepare.node import prepare

            emit(PreparationDone(prepare(job)))
    except HubUnavailable as error:
        emit(Fatal(code="hub-unavailable", message=str(error), retry=True))
        return Exit.PEER_ABSENT
    except InputError as error:
        return _refuse(str(error))
    except OSError as error:
        place = error.filename or job.recipe.run_dir / "cache"
        return _refuse(f"{place}: {error.strerror or error}. The data cache needs a writable folder with room.")
    return Exit.DONE


def _refuse(message: str) -> int:
    emit(Fatal(code="bad-input", message=message))
    show(message, sys.stderr)
    return Exit.BAD_INPUT


if __name__ == "__main__":
    exit_with(main)
