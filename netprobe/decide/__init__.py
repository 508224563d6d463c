"""Turn the nodes' records into choices and findings. All functions here are pure."""
