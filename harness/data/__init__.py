"""From files as people have them to token arrays that all ranks share. Nothing here imports Paddle."""
