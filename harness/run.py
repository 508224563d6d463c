"""`python -m harness.run`: start a job. Run the same line on every node."""

from harness.cli.run import main
from netprobe.support.usage import exit_with

if __name__ == "__main__":
    exit_with(main)
