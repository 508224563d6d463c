"""`python -m harness.prepare JOB.json [--dry-run]`, which each node's agent starts before it joins the others."""

import argparse
import sys

from harness import events
from harness.job import Job
from netprobe.errors import Exit, InputError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m harness.prepare")
    parser.add_argument("job", help="the job's description, as the agent writes it")
    parser.add_argument("--dry-run", action="store_true", help="print the plan; use no network and keep nothing")
    arguments = parser.parse_args()
    job = Job.read(arguments.job)
    try:
        if arguments.dry_run:
            from harness.prepare.plan import describe_plan

            sys.stdout.buffer.write(describe_plan(job).encode(errors="backslashreplace"))
        else:
            from harness.prepare.node import prepare

            events.emit("prepared", result=prepare(job))
    except InputError as error:
        return _refuse(str(error))
    except OSError as error:
        place = error.filename or job.recipe.run_dir / "cache"
        return _refuse(f"{place}: {error.strerror or error}. The data cache needs a writable folder with room.")
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    return Exit.DONE


def _refuse(message: str) -> int:
    events.emit("error", code="bad-input", message=message, fix="", retry=False)
    print(message, file=sys.stderr)
    return Exit.BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
