"""`python -m harness.examples RECIPE` makes a demo recipe's model where the recipe expects it, unless it is there."""

from pathlib import Path

from harness.examples.shipped import make_missing_model
from netprobe.support.errors import Exit
from netprobe.support.usage import Parser, exit_with


def main(arguments: list[str]) -> int:
    parser = Parser("python -m harness.examples", "Makes a demo recipe's model, unless it is there.")
    parser.add_argument("recipe", type=Path)
    make_missing_model(parser.parse_args(arguments).recipe)
    return Exit.DONE


if __name__ == "__main__":
    exit_with(main)
