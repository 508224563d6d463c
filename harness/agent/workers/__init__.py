"""Start worker processes: their environment, the keeper that owns them, and the relay to Paddle's store."""
