"""From what each rank did to the one failure that came first.

When a rank dies, its peers fail too, with broken pipes, resets and time-outs. Those are echoes. The first cause is the
earliest failure that is not one; if there are only echoes, it is the rank that left early or stalled.
"""
