"""Make an existing `paddle.distributed.launch` command use the address and ports that the preflight tested."""

import re
from collections.abc import Mapping

from netprobe.control.platforms import Given, Hints
from netprobe.decide.verdict import Verdict
from netprobe.exports import Export, Exports

_LAUNCHERS = ("paddle.distributed.launch", "fleetrun")


def launcher_exports(verdict: Verdict, rank: int, inherited: Mapping[str, str]) -> Exports:
    """Build the variables that make Paddle's launcher use the tested address and store port."""
    store_port = verdict.ports[0]
    exports = {
        "POD_IP": Export(verdict.assignment(rank).address, "replaces the launcher's look-up of the hostname"),
        "PORT_RANGE": Export(f"{store_port}:{store_port}", "makes the launcher put the store on the tested port"),
        "FLAGS_FIXED_PORT": Export(
            "6070", "numbers the workers' endpoints, on which nothing listens, outside that range"
        ),
    }
    if "PADDLE_MASTER" in inherited and "://" not in inherited["PADDLE_MASTER"]:
        exports["PADDLE_MASTER"] = Export(_meeting_point(verdict), "the launcher serves there only if it is POD_IP")
    return exports


def place_hints(command: list[str]) -> Hints:
    """Read the node count, rank and master from the launcher's options, which may be their only source."""
    found = {name: _find_option(command, name) for name in ("nnodes", "rank", "master")}
    return {
        name: Given(option[1], f"the launcher's --{name}")
        for name, option in found.items()
        if option and re.fullmatch(r"[^/]+" if name == "master" else r"[0-9]+", option[1])
    }


def redirect(command: list[str], verdict: Verdict) -> list[str]:
    """Return the command with its `--master` changed to node 0's tested address and spare port.

    Paddle's launcher serves `--master` only on a node whose POD_IP is spelled exactly the same.
    """
    option = _find_option(command, "master")
    if not option or "://" in option[1]:
        return command
    index, value = option
    return [*command[:index], command[index].removesuffix(value) + _meeting_point(verdict), *command[index + 1 :]]


def _meeting_point(verdict: Verdict) -> str:
    return f"{verdict.assignments[0].address}:{verdict.ports[-1]}"


def _find_option(command: list[str], name: str) -> tuple[int, str] | None:
    """Find one of the launcher's own options. Return the index of the word that holds its value, and the value."""
    start = next((index for index, word in enumerate(command) if word.endswith(_LAUNCHERS)), len(command))
    index = start + 1
    while index < len(command) and command[index].startswith("--"):
        option, equals, value = command[index].partition("=")
        if not equals:
            index += 1
            value = "".join(command[index : index + 1])
        if option == f"--{name}" and value:
            return index, value
        index += 1
    return None
