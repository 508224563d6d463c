"""What an agent and its child processes tell each other: the job, and events."""
