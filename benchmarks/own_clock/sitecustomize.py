"""On a worker's PYTHONPATH, makes its clock stand still outside its turns, for `benchmarks.throughput`.

Snapshots and checks get a share of the steps' time. If other jobs' turns counted as that, they would come too often.
"""

import os
import sys
import time

if "harness.training" in sys.orig_argv:
    _file, _real, _last = os.open(os.environ["STOPPED_NS_FILE"], os.O_RDONLY), time.monotonic, 0.0

    def _stopped_s() -> float:
        return int.from_bytes(os.pread(_file, 8, 0), "little") / 1e9

    def _own() -> float:
        global _last
        stopped_s, now = _stopped_s(), _real()
        if stopped_s != _stopped_s():  # its turn ended between the two readings
            return _own()
        _last = max(_last, now - stopped_s)  # SIGSTOP arrives a moment after it is sent
        return _last

    time.monotonic = _own
