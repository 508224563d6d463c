"""Start an agent's child processes, and kill them with all their descendants when the agent asks for it or dies.

The agent runs this file by its path, so it may import only the standard library. The keeper is a subreaper: it becomes
the parent of every orphan below it, so it can kill even a daemon that has started a new session.

Standard input: a line with the processes to start, then lines `[index, signal, whole_group]`. At EOF, all are killed.
Standard output: lines `[index, "pid" | "exit", number]`, and `[session, "orphan", exit code]`.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import time
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)


def _tell(index: int, what: str, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps([index, what, number]).encode() + b"\n")


def _spawn(spec: dict[str, Any]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(spec["output"], 1)
        os.dup2(spec["output"], 2)
        os.set_inheritable(spec["events"], True)
        os.execvpe(spec["command"][0], spec["command"], spec["env"])
    except OSError as error:
        os.write(2, f"cannot start {spec['command'][0]}: {error.strerror}\n".encode(errors="replace"))
    finally:
        os._exit(127)


def _own_children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _reap(workers: dict[int, int]) -> bool:
    """Collect the children that have exited, and report them. Return whether any child is left."""
    try:
        # An orphan is reported before it is collected: only until then is its session known, and it counts as alive.
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            if ended.si_pid in workers:
                _tell(workers.pop(ended.si_pid), "exit", code)
            else:
                _tell(os.getsid(ended.si_pid), "orphan", code)
            os.waitpid(ended.si_pid, 0)
    except ChildProcessError:
        return False
    return True


def main() -> None:
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A scheduler may signal every process of a job, and what to do about it is the agent's decision.
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    pending = b""
    while b"\n" not in pending:
        if not (chunk := os.read(0, 2**20)):
            return
        pending += chunk
    first, _, pending = pending.partition(b"\n")
    specs = json.loads(first)
    descriptors = [spec[name] for spec in specs for name in ("output", "events")]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    workers = {_spawn(spec): index for index, spec in enumerate(specs)}
    for descriptor in descriptors:
        os.close(descriptor)
    pids = list(workers)
    for index, pid in enumerate(pids):
        _tell(index, "pid", pid)

    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        _reap(workers)
        *lines, pending = pending.split(b"\n")
        for index, number, whole_group in map(json.loads, lines):
            with contextlib.suppress(ProcessLookupError):
                pid = pids[index]
                # A group may outlive its worker. Once it is empty, its number may become a stranger's.
                if pid in workers or (whole_group and pid in map(os.getpgid, _own_children())):
                    os.kill(-pid if whole_group else pid, number)
        ready = select.select([0, woken], [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
        if 0 in ready:
            if not (chunk := os.read(0, 4096)):
                break
            pending += chunk
    while _reap(workers):
        for pid in _own_children():
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


if __name__ == "__main__":
    main()
