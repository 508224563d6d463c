"""Tests the network between a job's nodes: it observes, decides, then reports.

Its interface is the command line and the JSON report: no module here is public.
"""
