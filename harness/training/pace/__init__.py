"""Measure how fast this rank computes, compared with the other nodes. docs/design/hangs.md describes the method."""
