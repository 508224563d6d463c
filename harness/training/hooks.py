"""Our functions that take the place of the libraries' private ones, and the proof that the libraries call them.

Assigning to a name that a new release has dropped raises no error. The job would train on without clipping, or save
without the optimizer's state. So each hook notes its first call, and `check` stops a job in which one was never called.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

from harness.planning.installation import untested_release
from harness.training.ranks import Ranks

Function = Callable[..., Any]
Stage = Literal["forward", "update"]
"""When a hook must have been called: after any forward pass, or after the first update of the weights."""

_expected: dict[Stage, dict[str, str]] = {"forward": {}, "update": {}}
"""For each stage that is not checked yet: its hooks' names, with what goes wrong without them."""
_called: set[str] = set()


def expect(stage: Stage, name: str, harm: str) -> None:
    _expected.get(stage, {})[name] = harm


def note_call(name: str) -> None:
    _called.add(name)


def watched(stage: Stage, name: str, harm: str, function: Function) -> Function:
    expect(stage, name, harm)

    @functools.wraps(function, updated=())
    def hook(*args: Any, **kwargs: Any) -> Any:
        note_call(name)
        return function(*args, **kwargs)

    return hook


def original(owner: Any, name: str, harm: str) -> Any:
    """Return the library's own value, and stop at once if the name is gone."""
    if not hasattr(owner, name):
        raise untested_release(f"there is no `{name}`, so {harm}")
    return getattr(owner, name)


def replace(stage: Stage, owner: Any, name: str, harm: str, make: Callable[[Any], Function]) -> None:
    """`make` gets the library's own value, and returns the hook."""
    setattr(owner, name, watched(stage, name, harm, make(original(owner, name, harm))))


def is_checked(stage: Stage) -> bool:
    return stage not in _expected


def check(stage: Stage, ranks: Ranks) -> None:
    """All ranks call this together. A call on any rank is enough, since a rank may have no weight to update."""
    if is_checked(stage):
        return
    reports = ranks.meet((_expected.pop(stage), sorted(_called)))
    called = {name for _, names in reports for name in names}
    silent = {name: harm for expected, _ in reports for name, harm in expected.items() if name not in called}
    if silent:
        raise untested_release("; ".join(f"`{name}` was never used, so {harm}" for name, harm in silent.items()))
