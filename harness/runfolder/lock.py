"""One job at a time in a folder. The kernel frees the lock however its holder dies."""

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
"""NFS keeps a dead machine's locks until its lease ends, 90 s by default."""


def lock_node_folder(folder: RunFolder, node_rank: int, job: str, wait_for_own: bool = False) -> BinaryIO:
    """Every job has a node 0, so a lock for each node keeps two jobs apart.

    With `wait_for_own`, a lock in the name of the same `job` is taken for that of the node that this one replaces.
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
        return file  # also where the file system has no locks, or no room for the note
