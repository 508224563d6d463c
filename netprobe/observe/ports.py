"""Who holds a port."""

import os

import psutil


def port_holder(port: int) -> str:
    """Only the program's name is given: its arguments may hold secrets."""
    try:
        for connection in psutil.net_connections("tcp"):
            ours = connection.laddr and connection.laddr.port == port
            if ours and connection.status == psutil.CONN_LISTEN and connection.pid:
                process = psutil.Process(connection.pid)
                scripts = [os.path.basename(word) for word in process.cmdline()[1:3] if word.endswith((".py", ".sh"))]
                return f"{' '.join([process.name(), *scripts])} (pid {connection.pid})"
    except psutil.Error:
        pass
    return "a process that cannot be seen from here (another container's or user's)"
