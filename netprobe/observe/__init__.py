"""Read this node's hardware and settings into plain records. `netprobe.decide` judges them."""
