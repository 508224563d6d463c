"""Reads this node into plain records. Nothing here judges them."""
