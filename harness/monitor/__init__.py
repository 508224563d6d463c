"""Show a running job to the tools that a cluster already has: Prometheus, chat and mail, SwanLab and W&B.

The agent never waits for any of them. The large libraries run in processes of their own.
"""
