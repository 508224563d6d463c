"""The arguments and the printing of each command."""
