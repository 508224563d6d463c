"""The import rules of docs/architecture.md: as written in the source, and as they turn out in a running agent."""

import ast
import subprocess
import sys

import pytest

from tests.rigs.commands import ROOT, clean_env

PADDLE = {"paddle", "paddleformers", "paddlenlp"}
HEAVY = PADDLE | {"numpy", "transformers", "tokenizers", "torch"}


def imports_under(folder):
    """(file, module) for every import, also those inside functions."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                yield from ((str(path.relative_to(ROOT)), module) for module in modules)


def top(module):
    return module.partition(".")[0]


def test_netprobe_needs_only_psutil():
    assert {top(module) for _, module in imports_under("netprobe")} - sys.stdlib_module_names == {"netprobe", "psutil"}


def test_decisions_neither_wait_nor_touch_the_system():
    assert not {top(module) for _, module in imports_under("netprobe/decide")} & {
        "asyncio",
        "os",
        "socket",
        "time",
        "psutil",
    }


def test_only_the_training_code_imports_paddle():
    importers = {path for path, module in imports_under("harness") if top(module) in PADDLE}
    assert importers
    assert [path for path in importers if not path.startswith("harness/training/")] == []


def test_only_the_command_line_knows_the_agent():
    importers = {path for path, module in imports_under("harness") if module.startswith("harness.agent")}
    assert {path for path in importers if not path.startswith("harness/agent/")} == {
        "harness/run.py",
        "harness/cli/start.py",
    }


def test_the_keeper_and_the_hook_need_only_the_standard_library():
    alone = ("harness/agent/workers/keeper.py", "harness/agent/workers/worker_hook/sitecustomize.py")
    assert {top(module) for path, module in imports_under("harness/agent") if path in alone} <= sys.stdlib_module_names


@pytest.mark.parametrize("name", ["demo", "ernie3-demo"])
def test_an_agent_that_plans_a_job_loads_nothing_heavy(name, tmp_path):
    script = f"""
import pathlib, sys
import harness.run, harness.agent.smoke, harness.checkpoints, harness.planning as planning
from harness.protocol.job import Shape
from harness.recipe.load import load_recipe
recipe = load_recipe("{name}.yaml")
planning.check(recipe, Shape(device="cpu", nnodes=2, nproc_per_node=recipe.parallel.tp), installed=False)
planning.identity(recipe)
print(*sys.modules)
"""
    options = {"cwd": tmp_path, "env": clean_env(), "check": True, "capture_output": True, "text": True}
    subprocess.run([sys.executable, "-m", "harness", "init", name], **options)
    assert not HEAVY & set(subprocess.run([sys.executable, "-c", script], **options).stdout.split())
