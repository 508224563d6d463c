"""Make an unchanged script print its Python stack on a crash or hang. Workers load this file through PYTHONPATH."""

from __future__ import annotations

import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _keeping_our_handlers(function: Any) -> Any:
    """Wrap a function that changes signal handlers, so that faulthandler is installed again after it."""

    def wrapped(*arguments: Any) -> None:
        faulthandler.disable()
        try:
            function(*arguments)
        finally:
            faulthandler.enable(2)

    return wrapped


class _AroundPaddleImport:
    """An import hook that installs our crash handlers again after Paddle is imported.

    Paddle's own handlers show no Python stack. Ours run first, and then call Paddle's.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "paddle" else None
        if spec and spec.loader:
            execute = _keeping_our_handlers(spec.loader.exec_module)

            def exec_module(module: Any) -> None:
                execute(module)
                # PaddleNLP and paddleformers call this on import, and it resets every handler.
                if hasattr(module, "disable_signal_handler"):
                    module.disable_signal_handler = _keeping_our_handlers(module.disable_signal_handler)

            spec.loader.exec_module = exec_module
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Run the environment's own sitecustomize module, which this file shadows."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


faulthandler.enable(2)
faulthandler.register(signal.SIGRTMIN + 7, 2)  # STACK_SIGNAL in harness/agent/health/stacks.py
sys.meta_path.insert(0, _AroundPaddleImport())
_run_the_hidden_sitecustomize()
