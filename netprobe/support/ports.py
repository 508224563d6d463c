"""Find the process that holds a TCP port."""

import os

import psutil


def reservation_name(port: int) -> str:
    """Return the name of the abstract Unix socket by which a job shows that it has reserved this TCP port."""
    return f"fleet-harness/port/{port}"


def port_holder(port: int) -> str:
    """Describe the process that holds a port, by program, script and pid. Other arguments may hold secrets."""
    try:
        if pid := _listener(port) or _reserver(port):
            process = psutil.Process(pid)
            scripts = [os.path.basename(word) for word in process.cmdline()[1:3] if word.endswith((".py", ".sh"))]
            return f"{' '.join([process.name(), *scripts])} (pid {pid})"
    except psutil.Error:
        pass
    return "a process that cannot be seen from here (another container's or user's)"


def _listener(port: int) -> int | None:
    listening = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
    return next((each.pid for each in listening if each.laddr and each.laddr.port == port and each.pid), None)


def _reserver(port: int) -> int | None:
    name = f"@{reservation_name(port)}"
    return next((each.pid for each in psutil.net_connections("unix") if str(each.laddr) == name and each.pid), None)
