"""`--dry-run`: the checks and the plan, without network or Paddle."""

import asyncio
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import planning
from harness.protocol.job import Job, resolve_shape
from harness.recipe.schema import Recipe
from harness.runfolder.paths import RunFolder
from harness.runfolder.state import read_state, refuse_another_run
from netprobe.control.place import Place
from netprobe.observe.node import Inventory
from netprobe.records.settings import Settings, with_changes
from netprobe.support.errors import Exit
from netprobe.support.redact import Redactor
from netprobe.support.terminal import show


def dry_run(recipe: Recipe, nnodes: int, sysroot: Path | None) -> int:
    env = with_changes(os.environ, recipe.env)
    inventory = Inventory(Place(), Settings(device=recipe.cluster.device, sysroot=sysroot), env)
    shape = resolve_shape(recipe, nnodes, asyncio.run(inventory.read_cards()))
    if recipe.command:
        planning.check_worker_count(recipe.parallel, shape)
        show(f"{recipe.name}: {shape.nnodes} x {shape.nproc_per_node} workers on {shape.device.upper()}, each running")
        show(f"  {Redactor(env).text(shlex.join(recipe.command))}\noutput: {recipe.run_dir}")
        return Exit.DONE
    for warning in planning.check(recipe, shape, installed=False):
        show(f"warning: {warning}")
    folder = RunFolder(recipe.run_dir)
    if folder.holds_results():
        refuse_another_run(folder, read_state(folder), planning.identity(recipe))
    with tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8") as file:
        file.write(Job(recipe=recipe, shape=shape).as_json())
        file.flush()
        prepared = subprocess.run([sys.executable, "-m", "harness.prepare", file.name, "--dry-run"], env=env)
    return Exit.BAD_INPUT if prepared.returncode else Exit.DONE
