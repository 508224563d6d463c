"""Read each data format into records, and name the line of every fault."""
