"""What each training library is told, and what it cannot do. The agent checks this without importing Paddle."""
