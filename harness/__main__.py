"""`python -m harness`: the commands around a run. Each imports only what it needs."""

import argparse
from collections.abc import Callable
from pathlib import Path

from netprobe.support.errors import Exit, InputError, nearest_hint
from netprobe.support.usage import Parser, exit_with


def _init(flags: argparse.Namespace) -> None:
    from harness import examples

    recipe = examples.init(flags.name, Path())
    flag = "--local-nodes 2" if "demo" in flags.name else "--dry-run"
    print(f"wrote {recipe}; next: python -m harness.run {recipe.name} {flag}")


def _status(flags: argparse.Namespace) -> None:
    from harness.cli.status import describe_run

    print(describe_run(flags.run_dir))


def _report(flags: argparse.Namespace) -> None:
    from harness.report import write_report

    print(write_report(flags.run_dir))


def _explain(flags: argparse.Namespace) -> None:
    from harness.diagnosis.explain import explain

    print(explain(flags.paths))


def _export(flags: argparse.Namespace) -> None:
    from harness.checkpoints.export import export

    step = export(flags.run_dir, flags.out_dir, flags.step, flags.base)
    print(f"wrote the model of step {step} to {flags.out_dir}")


def _compare(flags: argparse.Namespace) -> int:
    from harness.cli.compare import compare

    return compare(flags.recipe, flags.overrides, flags.sysroot)


def _k8s(flags: argparse.Namespace) -> None:
    from harness.deploy import kubernetes_manifests

    print(kubernetes_manifests(flags.recipe, flags.overrides, flags.image, flags.preflight_only), end="")


def _slurm(flags: argparse.Namespace) -> None:
    from harness.deploy import slurm_script

    print(slurm_script(flags.recipe, flags.overrides, flags.image, flags.preflight_only), end="")


# A command that returns nothing has succeeded.
COMMANDS: dict[str, tuple[Callable[[argparse.Namespace], int | None], str]] = {
    "init": (_init, "write a shipped recipe and its data here"),
    "status": (_status, "show a run's step, loss, speed, restarts and nodes"),
    "report": (_report, "write RUN_DIR/report.html"),
    "explain": (_explain, "say what failed first, from a run's folder or from plain logs"),
    "export": (_export, "turn a checkpoint into a model folder"),
    "compare": (_compare, "train a few steps on a card and on the CPU, and say whether they agree"),
    "k8s": (_k8s, "print Kubernetes manifests for a recipe"),
    "slurm": (_slurm, "print a Slurm batch script for a recipe"),
}


def build_parser(command: str) -> Parser:
    summary = COMMANDS[command][1]
    parser = Parser(f"python -m harness {command}", f"{summary[0].upper()}{summary[1:]}.")
    add = parser.add_argument
    if command == "init":
        add("name", nargs="?", default="demo", metavar="NAME", help="the recipe (demo); a wrong name lists them all")
    elif command == "explain":
        add("paths", nargs="+", type=Path, metavar="RUN_DIR|LOG", help="a run's folder, logs, or folders of logs")
    elif command in ("compare", "k8s", "slurm"):
        add("recipe", type=Path, metavar="RECIPE")
        add("overrides", nargs="*", default=[], metavar="key.path=value")
    else:
        add("run_dir", type=Path, metavar="RUN_DIR", help="the recipe's output_dir")
    if command == "compare":
        add("--sysroot", type=Path, metavar="DIR", help="as for `python -m harness.run`")
    elif command in ("k8s", "slurm"):
        add("--image", metavar="IMAGE", help="the container image")
        add("--preflight-only", action="store_true", help="a job that stops after the preflight's verdict")
    elif command == "export":
        add("out_dir", type=Path, metavar="OUT_DIR")
        add("--step", type=int, metavar="N", help="which checkpoint (the newest complete one)")
        add("--base", type=Path, metavar="DIR", help="the model that the run started from, if it has moved")
    return parser


def main(arguments: list[str]) -> int:
    if arguments and arguments[0] in COMMANDS:
        flags = build_parser(arguments[0]).parse_intermixed_args(arguments[1:])
        return COMMANDS[arguments[0]][0](flags) or Exit.DONE
    listing = "\n".join(f"  {name:9}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = Parser(
        "python -m harness",
        f"commands:\n{listing}",
        usage="%(prog)s COMMAND ...",
        epilog="A job itself is started with `python -m harness.run RECIPE`.",
    )
    if not arguments or arguments[0].startswith("-"):
        parser.parse_args(arguments)
        parser.error(f"give a command: {', '.join(COMMANDS)}")
    hint = (
        "; start a job with `python -m harness.run`" if arguments[0] == "run" else nearest_hint(arguments[0], COMMANDS)
    )
    raise InputError(f"{arguments[0]} is not a command{hint}\nSee `{parser.prog} --help`.")


if __name__ == "__main__":
    exit_with(main)
