"""`python -m harness.run`: the same line on every node."""

import argparse
import asyncio
import contextlib
import os
import re
import sys
from pathlib import Path

from harness.agent import farewell, hosting
from harness.agent.context import Options
from harness.recipe.document import Document
from harness.recipe.load import assemble, node_count_of, place_of, validate
from netprobe.errors import Exit, InputError
from netprobe.place import MAX_NODES
from netprobe.redact import Redactor
from netprobe.usage import Parser, exit_with, split_command


def build_parser() -> Parser:
    parser = Parser(
        "python -m harness.run",
        "Joins the nodes, tests the network between them, then starts and supervises the workers.",
        usage="%(prog)s [options] RECIPE [key.path=value ...]\n"
        "       %(prog)s [options] [RECIPE] [key.path=value ...] -- COMMAND ...",
        epilog="A node's place comes from NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT, or from the platform.\n"
        "Exit codes: 0 done, 2 bad input, 3 preflight failed, 4 training failed, 75 a peer is absent, 143 stopped.\n"
        "`python -m harness init` writes a recipe to start from.",
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="check recipe, layout, model and data, and print the plan")
    add("--preflight-only", action="store_true", help="stop after the preflight's verdict")
    add("--smoke", action="store_true", help="test collectives and a tiny step: on one card, one node, all nodes")
    add("--skip-preflight", action="store_true", help="join without probing")
    add("--local-nodes", type=int, metavar="N", help="run N agents on this machine, over loopback")
    add("--sysroot", type=Path, metavar="DIR", help="read sys/, proc/ and dev/ there; run no vendor or RDMA program")
    return parser


def main(arguments: list[str]) -> int:
    own, command = split_command(arguments)
    parser = build_parser()
    flags = parser.parse_intermixed_args(own)
    options = _options(parser, flags)
    words = flags.words
    path = words.pop(0) if words and (not re.match(r"[\w.]+=", words[0]) or os.path.exists(words[0])) else None
    if not path and not command:
        if options.mode != "train":
            command = [sys.executable]  # a test of the cluster needs no job, and never runs this
        elif not words:
            parser.error("give a recipe, or a command after `--`")
    document = None
    try:
        document = assemble(path, words, command)
        recipe = validate(document)
        if flags.dry_run:
            from harness.dry_run import dry_run

            return dry_run(recipe, options.local_nodes or node_count_of(document, os.environ), options.sysroot)
        if options.local_nodes:
            return asyncio.run(hosting.run_local_nodes(recipe, options))
        place = place_of(document, os.environ)
    except InputError as error:
        return _refuse(error, document, path, alone=bool(flags.dry_run or options.local_nodes))
    return asyncio.run(hosting.run_node(recipe, place, options))


def _options(parser: Parser, flags: argparse.Namespace) -> Options:
    if flags.preflight_only and (flags.smoke or flags.skip_preflight):
        parser.error("--preflight-only goes with neither --smoke nor --skip-preflight")
    if flags.local_nodes is not None and not 1 <= flags.local_nodes <= MAX_NODES:
        parser.error(f"--local-nodes takes a count from 1 to {MAX_NODES}")
    if flags.sysroot and not flags.sysroot.is_dir():
        parser.error(f"--sysroot: {flags.sysroot} is not a folder")
    return Options(
        "preflight-only" if flags.preflight_only else "smoke" if flags.smoke else "train",
        flags.skip_preflight,
        flags.local_nodes or 0,
        flags.sysroot,
    )


def _refuse(error: InputError, document: Document | None, path: str | None, alone: bool) -> int:
    problem = Redactor(os.environ).text(str(error))
    print(f"error: {problem}", file=sys.stderr)
    farewell.write_termination_message(os.environ, f"error: {problem}")
    with contextlib.suppress(InputError):
        place = place_of(document or Document(""), os.environ)
        if place.nnodes > 1 and not alone:
            asyncio.run(
                hosting.tell_peers(place, str(document.values["name"]) if document else _name_in(path), problem)
            )
    return Exit.BAD_INPUT


def _name_in(path: str | None) -> str:
    """The job's name, from a file that is not even YAML."""
    with contextlib.suppress(OSError), open(path or "", encoding="utf-8-sig", errors="replace") as file:
        if found := re.search(r"""^name: +["']?([^"'#\n]+)""", file.read(2**16), re.M):
            return found[1].strip()
    return Path(path).stem if path else "job"


if __name__ == "__main__":
    exit_with(main)
