"""Read and build the variables that say which of a container's cards a process may use."""

import re
from collections.abc import Iterable, Mapping

from netprobe.support.errors import InputError

VISIBILITY_VARIABLES = ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
"""In the order in which Paddle's launcher reads them."""
GRANTED_VARIABLE = "HARNESS_CARDS"
"""How many cards the pod asked for. Our manifests set it, because a pod cannot read that from Kubernetes."""
TOOLKIT_VARIABLE = "CXPU_VISIBLE_DEVICES"
"""The cards that Kunlunxin's container toolkit was told to give to the container."""


def visibility_exports(env: Mapping[str, str], cards: Iterable[object]) -> dict[str, str]:
    """Build the variables that make only these cards visible.

    XPULINK_VISIBLE_DEVICES is included only if it is already set, because it would override the others.
    """
    names = (name for name in VISIBILITY_VARIABLES if name in env or name != "XPULINK_VISIBLE_DEVICES")
    return dict.fromkeys(names, ",".join(map(str, cards)))


def list_variable(env: Mapping[str, str]) -> str | None:
    """Name the variable that lists the visible cards. None means that all are visible."""
    name = next((name for name in VISIBILITY_VARIABLES if name in env), None)
    return name if name and env[name] != "all" else None


def visible_indexes(env: Mapping[str, str], count: int) -> tuple[list[int], str | None]:
    """Return the indexes of the visible cards out of `count`. If the variable is wrong, return none and the reason."""
    if not (name := list_variable(env)):
        return list(range(count)), None
    if not env[name].strip():
        return [], f"{name} is set but blank, which hides every card"
    wanted = [word.strip() for word in env[name].split(",") if word.strip()]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(map(str, range(count))):
        return [], f"{name}={env[name]} does not list distinct cards from 0 to {count - 1}"
    return list(map(int, wanted)), None


def granted_count(env: Mapping[str, str]) -> int | None:
    """Return how many cards the container asked for, if that is known."""
    if text := env.get(GRANTED_VARIABLE, "").strip():
        if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
            raise InputError(f"{GRANTED_VARIABLE} is {text!r}; set it to the number of cards that the pod asks for")
        return int(text)
    # Only the length counts: which of a card's numbers the toolkit uses is not published.
    listed = env.get(TOOLKIT_VARIABLE, "").replace(" ", "")
    return listed.count(",") + 1 if re.fullmatch(r"[0-9]+(,[0-9]+)*", listed) else None
