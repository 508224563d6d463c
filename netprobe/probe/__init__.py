"""Test the TCP and RDMA paths between the job's own nodes."""
