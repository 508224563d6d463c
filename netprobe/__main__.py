from netprobe.cli import main
from netprobe.usage import exit_with

exit_with(main)
