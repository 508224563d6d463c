"""The recipe: its typed sections, and reading it from YAML and the command line."""
