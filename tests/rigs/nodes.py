"""A job's nodes as plain processes on loopback. These need no root; pods.py gives each node a network of its own."""

import contextlib
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.rigs.commands import clean_env, free_port, wait_until

_MARK = "TEST_NODE"


@dataclass
class Running:
    process: subprocess.Popen
    log: Path

    @property
    def output(self):
        """Both streams so far."""
        return self.log.read_text(errors="replace")

    @property
    def returncode(self):
        return self.process.poll()

    def wait(self, timeout=300):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None
        return self

    def wait_for(self, text, timeout=120):
        wait_until(lambda: self.returncode is not None or text in self.output, repr(text), timeout)
        assert text in self.output, self.output


class Nodes:
    """Starts commands on nodes. A subclass says what a node is: `place`, `pids` and `enter`."""

    def __init__(self, count, folder):
        self.count, self.folder = count, Path(folder)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in range(self.count):
            for pid in self.pids(pod):  # all of these were started by us
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
        for running in self._started:
            running.process.kill()
            running.process.wait()

    def start(self, pod, command, env=None, cwd=None):
        """With the node's place in the environment; None in `env` removes a variable."""
        variables = {name: value for name, value in (self.place(pod) | (env or {})).items() if value is not None}
        log = self.folder / f".output-{pod}-{len(self._started)}"
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, [*self.enter(pod), *command])),
                env=clean_env(**variables),
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._started.append(Running(process, log))
        return self._started[-1]

    def start_all(self, command, env=None, cwd=None):
        """Each argument may be a function of the pod's number."""
        return [
            self.start(pod, *(each(pod) if callable(each) else each for each in (command, env, cwd)))
            for pod in range(self.count)
        ]

    def run_all(self, command, env=None, cwd=None, timeout=300):
        deadline = time.monotonic() + timeout
        return [running.wait(max(deadline - time.monotonic(), 1)) for running in self.start_all(command, env, cwd)]


class LoopbackNodes(Nodes):
    def __init__(self, count, folder):
        super().__init__(count, folder)
        self.hostnames = [socket.gethostname()] * count
        self._port = free_port()

    def place(self, pod):
        place = {"NNODES": self.count, "NODE_RANK": pod, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._port}
        return place | {_MARK: pod}

    def pids(self, pod):
        """All that a node starts works in the test's folder. A daemon that has lost its mark counts for every node."""
        here = (each for each in psutil.process_iter(["cwd", "environ"]) if each.info["cwd"] == str(self.folder))
        return [each.pid for each in here if (each.info["environ"] or {}).get(_MARK, str(pod)) == str(pod)]

    def enter(self, pod):
        return []
