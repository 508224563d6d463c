"""Paddle's real TCP store in a process of its own, and a line to it that the tests can cut."""

import asyncio
import subprocess
import sys

from tests.rigs.commands import clean_env

_SERVER = """
import sys
from paddle.base import core
stores = {}
print("ready", flush=True)
for port in map(int, sys.stdin):
    stores[port] = core.TCPStore("127.0.0.1", port, True, 1)
    print("ready", flush=True)
"""


class StoreHost:
    def __init__(self, python=sys.executable, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([python, "-c", _SERVER], env=clean_env(**env), text=True, **pipes)
        self._wait()

    def open(self, port):
        print(port, file=self._process.stdin, flush=True)
        self._wait()
        return port

    def close(self):
        self._process.kill()
        self._process.communicate()

    def _wait(self):
        assert "ready\n" in iter(self._process.stdout.readline, "")


class Middlebox:
    """Accepts at once, like a sidecar, and forwards to `target`."""

    def __init__(self, target):
        self.target = target
        self.lose_request = self.lose_reply = None
        """Bytes that mark the next request to be cut: before the store gets it, or after."""
        self._writers = []

    async def start(self):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self.server.sockets[0].getsockname()[1]
        return self

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, reader, writer):
        try:
            store_reader, store_writer = await asyncio.open_connection("127.0.0.1", self.target)
        except OSError:
            writer.close()
            return
        self._writers += [writer, store_writer]
        doomed = False

        async def requests():
            nonlocal doomed
            while data := await reader.read(65536):
                if self.lose_request and self.lose_request in data:
                    self.lose_request = None
                    return
                if self.lose_reply and self.lose_reply in data:
                    self.lose_reply, doomed = None, True
                store_writer.write(data)

        async def replies():
            while (data := await store_reader.read(65536)) and not doomed:
                writer.write(data)

        tasks = [asyncio.create_task(requests()), asyncio.create_task(replies())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            writer.close()
            store_writer.close()
            await asyncio.gather(*tasks, return_exceptions=True)
