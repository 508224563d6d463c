"""What the parts of one node's agent share."""

import os
import socket
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.agent.console import Console
from harness.agent.health.activity import Activity
from harness.agent.options import Options
from harness.diagnosis.first_cause import Vitals
from harness.recipe.schema import Recipe
from harness.runfolder.paths import RunFolder
from harness.runfolder.status import STATUS_EVERY_S, STATUS_VERSION, WorkerStatus
from harness.runfolder.writer import Writer
from netprobe.control.place import Place
from netprobe.support.redact import Redactor


class Context:
    def __init__(self, recipe: Recipe, place: Place, options: Options, inherited: Mapping[str, str]) -> None:
        self.recipe, self.place, self.options, self.inherited = recipe, place, options, inherited
        self.redactor = Redactor(inherited, recipe.env)
        self.console = Console(self.redactor, quiet=bool(options.local_nodes and place.rank))
        self.folder = RunFolder(recipe.run_dir)
        self.writer = Writer(self.folder, place.rank, self.console.warn)
        self.scratch = tempfile.TemporaryDirectory(prefix="fleet-harness-", ignore_cleanup_errors=True)
        self._status_at = 0.0

    def heartbeat_file(self, rank: int) -> Path:
        return Path(self.scratch.name, f"heartbeat-{rank}")

    def note_status(self, state: str, **fields: Any) -> None:
        self._status_at = time.monotonic()
        status = {"version": STATUS_VERSION, "hostname": socket.gethostname(), "pid": os.getpid(), "state": state}
        self.writer.json(self.folder.status(self.place.rank), {**status, "time": time.time(), **fields})

    def note_workers(self, workers: list[Activity], vitals: Vitals) -> None:
        if time.monotonic() - self._status_at >= STATUS_EVERY_S:
            rows = [vars(WorkerStatus(w.child.rank, w.child.pid, w.phase, w.step)) for w in workers]
            self.note_status("running", workers=rows, **vars(vitals))
