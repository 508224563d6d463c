"""On a worker's PYTHONPATH, applies the functions of tests/training/patches.py that WORKER_PATCH names."""

import os
import sys

if "harness.training" in sys.orig_argv and (names := os.environ.get("WORKER_PATCH")):
    from tests.training import patches

    for name in names.split():
        getattr(patches, name)()
