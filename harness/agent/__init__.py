"""The agent: one for each node. It joins, probes, then starts and supervises the workers. It never imports Paddle."""
