"""A node's place in the job, from the recipe and the environment.

This works on a recipe with mistakes too, so that the peers can be told.
"""

from collections.abc import Mapping

from harness.recipe.document import Document
from netprobe.control.place import Place, find_place
from netprobe.control.platforms import Given, Hints


def place_of(document: Document, env: Mapping[str, str]) -> Place:
    return find_place(env, *_hints(document))


def node_count_of(document: Document, env: Mapping[str, str]) -> int:
    """Find the number of nodes for a dry run, which needs no rank and no master."""
    command_line, in_file = _hints(document)
    anywhere = {"rank": Given("0", ""), "master": Given("localhost", "")}
    return find_place(env, command_line | anywhere, in_file).nnodes


def _hints(document: Document) -> tuple[Hints, Hints]:
    command_line: Hints = {}
    in_file: Hints = {}
    cluster = document.values.get("cluster")
    for hint, key in (("nnodes", "nnodes"), ("rank", "node_rank"), ("master", "master"), ("hosts", "hosts")):
        value = cluster.get(key) if isinstance(cluster, dict) else None
        if isinstance(text := ",".join(value) if key == "hosts" and value else value, str):
            where = document.place(("cluster", key))
            hints = command_line if where.startswith("command line") else in_file
            hints[hint] = Given(text, f"cluster.{key} ({where})")
    return command_line, in_file
