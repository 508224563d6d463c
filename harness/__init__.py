"""Starts and supervises Paddle fleet jobs. Its interface is the command line: no module here is public."""
