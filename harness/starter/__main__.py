"""`python -m harness.starter RECIPE` makes a demo recipe's model where the recipe expects it, unless it is there."""

import argparse
import sys
from pathlib import Path

from harness.starter.shipped import make_missing_model
from netprobe.errors import Exit, InputError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m harness.starter", description=__doc__)
    parser.add_argument("recipe", type=Path)
    try:
        make_missing_model(parser.parse_args().recipe)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(Exit.BAD_INPUT)
