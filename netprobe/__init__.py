"""Test the network between a job's nodes: observe each node, decide what to use, then report.

The public interface is the command line and the JSON report. No module here is public.
"""
