"""`python -m harness`: the commands around a run."""

from harness.cli.commands import main
from netprobe.support.usage import exit_with

if __name__ == "__main__":
    exit_with(main)
