"""What can be known about a job before it starts. This runs inside the agent, so it imports nothing heavy."""

from harness.planning.checks import check
from harness.planning.layout import check_worker_count, node_counts
from harness.planning.same_run import identity

__all__ = ["check", "check_worker_count", "identity", "node_counts"]
