"""What a child process tells its agent: one JSON object a line, on an inherited pipe.

| event | fields | from |
|---|---|---|
| `phase` | `name`: load, train, evaluate, save, export, or a stage of the smoke test | every rank, as it enters one |
| `alive` | | every rank, after a unit of work (a micro-batch, a file), unless it has only just reported |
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
import time
from typing import Any

PIPE_VARIABLE = "HARNESS_EVENTS_FD"
ALIVE_GAP_S = 0.5
"""Any event shows life, and each wakes the agent, which takes CPU time from the workers."""

_emitted_at = -ALIVE_GAP_S


def emit(event: str, **fields: Any) -> None:
    """Does nothing in a process that no agent started."""
    global _emitted_at
    now = time.monotonic()
    if event == "alive" and now - _emitted_at < ALIVE_GAP_S:
        return
    if descriptor := os.environ.get(PIPE_VARIABLE):
        _emitted_at = now
        line = json.dumps({"event": event, **fields}).encode() + b"\n"
        # Without its agent this process is about to be killed anyway.
        with contextlib.suppress(BrokenPipeError):
            while line:
                line = line[os.write(int(descriptor), line) :]
