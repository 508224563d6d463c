"""Parse the arguments of `python -m harness.run`, and start the job."""

import argparse
import os
import re
import sys
from pathlib import Path

from harness.agent.options import DEFAULT_NEW_TOKENS, Mode, Options
from netprobe.control.place import MAX_NODES
from netprobe.support.usage import Parser, split_command

MOST_NEW_TOKENS = 1 << 17


def build_parser() -> Parser:
    parser = Parser(
        "python -m harness.run",
        "Joins the nodes, tests the network between them, then starts and supervises the workers.",
        usage="%(prog)s [options] RECIPE [key.path=value ...]\n"
        "       %(prog)s [options] [RECIPE] [key.path=value ...] -- COMMAND ...",
        epilog="Set NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT on each node, unless the platform provides them.\n"
        "Exit codes: 0 done, 2 bad input, 3 preflight failed, 4 training failed, 75 a peer is absent, 143 stopped.\n"
        "`python -m harness init` writes a recipe to start from.",
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="check recipe, layout, model and data, and print the plan")
    add("--evaluate", metavar="FILE", help="score FILE with the run's result; the last line of output is JSON")
    add("--predict", metavar="FILE", help="answer each record of FILE, into output_dir/predictions.jsonl")
    add("--max-new-tokens", type=int, metavar="N", help=f"the longest prediction; {DEFAULT_NEW_TOKENS} by default")
    add("--preflight-only", action="store_true", help="run the preflight, then stop")
    add("--smoke", action="store_true", help="test collectives and a tiny step: on one card, one node, all nodes")
    add("--skip-preflight", action="store_true", help="join the nodes without testing the network")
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
        if options.mode in ("preflight-only", "smoke"):
            command = [sys.executable]  # a placeholder: a cluster test never runs the command
        elif not words:
            parser.error("give a recipe, or a command after `--`")
    # This slow import comes late, so that Ctrl-C is handled during it, and `--help` and usage errors are quick.
    from harness.cli.start import start

    return start(path, words, command, options, flags.dry_run)


def _options(parser: Parser, flags: argparse.Namespace) -> Options:
    if flags.preflight_only and (flags.smoke or flags.skip_preflight):
        parser.error("--preflight-only cannot be used with --smoke or --skip-preflight")
    if flags.local_nodes is not None and not 1 <= flags.local_nodes <= MAX_NODES:
        parser.error(f"--local-nodes takes a count from 1 to {MAX_NODES}")
    if flags.sysroot and not flags.sysroot.is_dir():
        parser.error(f"--sysroot: {flags.sysroot} is not a folder")
    file = flags.predict if flags.evaluate is None else flags.evaluate
    both = flags.evaluate is not None and flags.predict is not None
    if file is not None and (both or not file or flags.dry_run or flags.smoke or flags.preflight_only):
        parser.error("give --evaluate or --predict a file, and no --dry-run, --smoke or --preflight-only beside it")
    if flags.max_new_tokens is not None and not (flags.predict and 1 <= flags.max_new_tokens <= MOST_NEW_TOKENS):
        parser.error(f"--max-new-tokens takes a count from 1 to {MOST_NEW_TOKENS:,}, and goes with --predict")
    modes: tuple[Mode, ...] = ("evaluate", "predict", "preflight-only", "smoke")
    return Options(
        next((mode for mode in modes if getattr(flags, mode.replace("-", "_"))), "train"),
        flags.skip_preflight,
        flags.local_nodes or 0,
        flags.sysroot,
        file or "",
        flags.max_new_tokens or DEFAULT_NEW_TOKENS,
    )
