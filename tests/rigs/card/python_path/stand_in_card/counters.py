"""What the plug-in has counted in this process, in bytes."""

import ctypes

from stand_in_card.python_kernel import PLUGIN

used, peak, to_host = PLUGIN.UsedBytes, PLUGIN.PeakBytes, PLUGIN.BytesToHost
used.restype = peak.restype = to_host.restype = ctypes.c_int64
