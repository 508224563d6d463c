"""What a child process tells its agent: one JSON object a line, on an inherited pipe.

| event | fields | from |
|---|---|---|
| `phase` | `name`: load, train, evaluate, save, export, or a stage of the smoke test | every rank, as it enters one |
| `alive` | | every rank, after each unit of work (a micro-batch, a file) |
| `begin` | `step` (0, or the one resumed from), `total_steps` | every rank, before the first step |
| `step` | `step`, `loss`, `learning_rate`, `grad_norm`, `tokens`, `seconds` | every rank, all alike |
| `evaluation` | `step`, `eval_loss`, and any other figure | every rank, all alike |
| `checkpoint` | `step` | every rank, once it is complete and visible |
| `progress` | `label`, `done`, `total`, `unit` | the preparation, for a progress bar |
| `prepared` | `result` | the preparation, at its end |
| `note`, `warning` | `message` | any one process, for the console |
| `error` | `message`, `fix`, `code` (a failure code, or `bad-input`), `retry` | a process that is about to exit |
"""

import contextlib
import json
import os
from typing import Any

PIPE_VARIABLE = "HARNESS_EVENTS_FD"


def emit(event: str, **fields: Any) -> None:
    """Does nothing in a process that no agent started."""
    if descriptor := os.environ.get(PIPE_VARIABLE):
        line = json.dumps({"event": event, **fields}).encode() + b"\n"
        # Without its agent this process is about to be killed anyway.
        with contextlib.suppress(BrokenPipeError):
            while line:
                line = line[os.write(int(descriptor), line) :]
