"""Lock a run folder, so that only one job writes to it. The kernel releases the lock when its process ends."""

import errno
import fcntl
import os
import socket
import time
from typing import BinaryIO

from harness.runfolder.paths import RunFolder
from netprobe.observe.sysfs import read
from netprobe.support.errors import InputError

DEAD_HOLDER_S = 120.0
"""How long to wait for a dead node's lock. NFS keeps it until the lease ends, after 90 s by default."""


def lock_node_folder(folder: RunFolder, node_rank: int, job: str, wait_for_own: bool = False) -> BinaryIO:
    """Lock this node's folder, and return the open file that holds the lock.

    Raise InputError if another job holds it. Every job has a node 0, so two jobs always conflict on that lock.

    With `wait_for_own`, wait for a lock that the same `job` holds: it belongs to the node that this one replaces.
    """
    path = folder.lock(node_rank)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
    except OSError as error:
        raise InputError(f"output_dir: cannot write in {folder.root}: {error.strerror}; choose another") from None
    deadline = time.monotonic() + DEAD_HOLDER_S
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate()
            file.write(f"{job}\npid {os.getpid()} on {socket.gethostname()}\n".encode(errors="replace"))
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                holder, _, process = read(path).rpartition("\n")
                if wait_for_own and holder == job and time.monotonic() < deadline:
                    time.sleep(0.2)
                    continue
                file.close()
                raise InputError(
                    f"output_dir: another job ({process}) is writing {folder.root}; stop it, or set another output_dir"
                ) from None
        return file  # even if the file system has no locks, or no room for the holder's name
