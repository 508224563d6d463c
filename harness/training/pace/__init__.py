"""Measure how fast this rank computes, compared with the other nodes. docs/hangs.md describes the method."""
