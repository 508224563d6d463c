"""Tests of the paths between the job's own nodes."""
