"""Each of the relay's rules, against Paddle's real store in both its implementations."""

import asyncio
import functools
import inspect
import os
import struct
import sys

import pytest

from harness.agent.workers.relay import Command, Patience, Relay, request, speaks_known_protocol
from tests.agent.store import Middlebox, StoreHost
from tests.rigs.commands import free_port

pytestmark = [pytest.mark.paddle, pytest.mark.xdist_group("relay")]


@pytest.fixture(scope="module", params=["libuv", "poll"])
def host(request):
    """RELAY_TEST_PYTHON names a Python with another release of Paddle."""
    python = os.environ.get("RELAY_TEST_PYTHON", sys.executable)
    stores = StoreHost(python, FLAGS_tcp_store_using_libuv=int(request.param == "libuv"))
    yield stores
    stores.close()


class Client:
    @classmethod
    async def connect(cls, port):
        client = cls()
        client.reader, client.writer = await asyncio.open_connection("127.0.0.1", port)
        return client

    async def add(self, key, amount):
        self.writer.write(request(Command.ADD, key, struct.pack("<q", amount)))
        return struct.unpack("<q", await self.reader.readexactly(8))[0]

    def set(self, key, value):
        self.writer.write(request(Command.SET, key, struct.pack("<Q", len(value)) + value))

    async def get(self, key):
        self.writer.write(request(Command.GET, key))
        return await self.reader.readexactly(struct.unpack("<Q", await self.reader.readexactly(8))[0])

    async def has(self, key):
        self.writer.write(request(Command.CHECK, key))
        return {2: True, 3: False}[struct.unpack("<I", await self.reader.readexactly(4))[0]]

    async def wait(self, key):
        self.writer.write(request(Command.WAIT, key))
        assert await self.reader.readexactly(4) == struct.pack("<I", 1)


class Scene:
    """worker -> relay -> middlebox -> store, and a direct line to the store beside them."""

    async def set_up(self, host, framed, store_up):
        self.host, self.port, self.redials = host, free_port(), []
        self.box = await Middlebox(self.port).start()
        self.relay = Relay(("127.0.0.1", self.box.port), framed, self.redials.append, Patience(redial=3, refused=0.2))
        self.worker = await Client.connect(await self.relay.start())
        if store_up:
            await self.start_store()

    async def start_store(self):
        self.direct = await Client.connect(self.host.open(self.port))

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.005)


def scene(framed=True, store_up=True):
    def decorate(test):
        @functools.wraps(test)
        def run(host):
            async def main():
                current = Scene()
                await current.set_up(host, framed, store_up)
                try:
                    await asyncio.wait_for(test(current), 60)
                finally:
                    await current.relay.close()
                    current.box.server.close()

            asyncio.run(main())

        run.__signature__ = inspect.signature(lambda host: None)
        return run

    return decorate


@scene(store_up=False)
async def test_it_accepts_at_once_and_takes_no_sidecar_for_the_store(s):
    adding = asyncio.create_task(s.worker.add(b"/n", 1))
    assert not (await asyncio.wait([adding], timeout=0.3))[0]
    await s.start_store()
    assert await adding == 1
    assert s.redials == []


@scene()
async def test_an_idle_cut_is_redialled_and_reported_before_every_kind_of_request(s):
    value = os.urandom(3 * 2**20)
    assert await s.worker.add(b"/n", 2) == 2
    s.box.cut()
    assert await s.worker.add(b"/n", 3) == 5
    s.box.cut()
    s.worker.set(b"/k", value)
    assert await s.worker.has(b"/k")
    s.box.cut()
    assert await s.worker.get(b"/k") == value
    s.box.cut()
    assert not await s.worker.has(b"/absent")
    s.box.cut()
    await s.worker.wait(b"/k")
    assert len(s.redials) == 5


@scene()
async def test_a_wait_outlives_any_number_of_cuts_and_gets_no_made_up_reply(s):
    await s.worker.has(b"/late")
    waiting = asyncio.create_task(s.worker.wait(b"/late"))
    for cuts in range(1, 13):
        await asyncio.sleep(0.02)
        s.box.cut()
        await s.until(lambda cuts=cuts: len(s.redials) == cuts)
    assert not waiting.done()
    s.direct.set(b"/late", b"here")
    await waiting
    assert await s.worker.get(b"/late") == b"here"  # no second reply is in the way


@scene()
async def test_a_set_that_is_lost_on_the_way_is_sent_again(s):
    s.direct.set(b"/k", b"old")
    await s.direct.has(b"/k")
    s.box.lose_request = b"new"
    s.worker.set(b"/k", b"new")
    assert await s.worker.get(b"/k") == b"new"
    assert len(s.redials) == 1


@scene()
async def test_a_get_whose_reply_is_lost_is_sent_again(s):
    s.worker.set(b"/k", b"value")
    s.box.lose_reply = request(Command.GET, b"/k")
    assert await s.worker.get(b"/k") == b"value"
    assert len(s.redials) == 1


@scene()
async def test_an_add_that_breaks_is_never_repeated(s):
    s.box.lose_reply = b"/counter"
    with pytest.raises(asyncio.IncompleteReadError):
        await s.worker.add(b"/counter", 1)
    assert await s.direct.get(b"/counter") == b"1"
    assert "ADD" in s.relay.gave_up


@scene()
async def test_an_old_worker_cannot_write_into_a_restarted_store(s):
    await s.worker.add(b"/n", 1)
    s.port = s.box.target = free_port()
    await s.start_store()
    s.box.cut()
    s.worker.set(b"/stale", b"x")
    assert await s.worker.reader.read() == b""
    assert not await s.direct.has(b"/stale")
    assert "no longer this attempt's" in s.relay.gave_up


@scene()
async def test_the_worker_is_closed_when_the_store_is_gone(s):
    await s.worker.add(b"/n", 1)
    s.box.server.close()
    s.box.cut()
    with pytest.raises(asyncio.IncompleteReadError):
        await s.worker.wait(b"/never")
    assert "did not answer" in s.relay.gave_up


@scene(framed=False)
async def test_an_unknown_protocol_is_forwarded_plainly(s):
    assert await s.worker.add(b"/n", 1) == 1
    assert not await s.direct.has(s.relay.marker)
    s.box.cut()
    assert await s.worker.reader.read() == b""
    assert s.redials == []


@pytest.mark.parametrize(
    ("version", "known"),
    [("3.3.1", True), ("3.3.0.dev20260122", True), ("2.6.2", True), ("2.5.2", False), ("3.30.0", False), (None, False)],
)
def test_only_known_releases_are_framed(version, known):
    assert speaks_known_protocol(version) == known
