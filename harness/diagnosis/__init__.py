"""Find the failure that came first, from the state of every rank.

When a rank dies, its peers fail too, with broken pipes, resets and timeouts. These are follow-on errors. The first
cause is the earliest failure that is not a follow-on error. If there is none, it is the rank that exited early or
stalled.
"""
