"""The control channel: a star around node 0 that carries framed JSON and outlives a cut connection."""
