"""A real job whose last rank prints a log and ends, while the other ranks wait."""

import json
import sys

from tests.rigs.commands import run_module

SCRIPT = """
import os, sys, time
if int(os.environ["RANK"]) < int(os.environ["WORLD_SIZE"]) - 1:
    time.sleep(600 if int(sys.argv[2]) else 0)
    sys.exit()
os.write(2, open(sys.argv[1], "rb").read())
code = int(sys.argv[2])
os.kill(os.getpid(), -code) if code < 0 else sys.exit(code)
"""


def replay(folder, log, exit_code=1, *flags):
    """Return the job's result, and its failure if it has one."""
    (folder / "replay.py").write_text(SCRIPT)
    command = [sys.executable, "replay.py", log, exit_code]
    result = run_module("harness.run", "output_dir=run", *flags, "--", *command, cwd=folder, timeout=300)
    path = folder / "run/node-0/failure.json"
    return result, json.loads(path.read_text()) if path.exists() else None
