"""On a worker's PYTHONPATH, applies the functions of tests/training/patches.py that WORKER_PATCH names."""

import os
import runpy
import sys

if "STAND_IN_MESSAGES" in os.environ:  # this file hides the stand-in card's own
    runpy.run_path(os.path.join(os.path.dirname(__file__), "../../rigs/card/python_path/sitecustomize.py"))

if "harness.training" in sys.orig_argv and (names := os.environ.get("WORKER_PATCH")):
    from harness.training import vendor_layers

    vendor_layers.hide()  # the patches import the library before the worker gets to this
    from tests.training import patches

    for name in names.split():
        getattr(patches, name)()
