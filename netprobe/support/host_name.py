"""Name this node for people."""

import os
import socket

MACHINE_VARIABLE = "HARNESS_MACHINE"
"""The machine that runs this container. The generated manifests set it to the pod's `spec.nodeName`."""


def host_name() -> str:
    """Return the hostname, and the machine if that is another name: an operator drains a machine, not a pod."""
    name, machine = socket.gethostname(), os.environ.get(MACHINE_VARIABLE, "").strip()[:253]
    return f"{name} on {machine}" if machine and machine != name else name
