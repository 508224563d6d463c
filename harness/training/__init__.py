"""What runs inside the workers. Nothing outside this package imports Paddle."""
