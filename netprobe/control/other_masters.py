"""Detect a second node that acts as node 0, either on this node's master port or at the master address."""

import asyncio
import contextlib
import errno
import socket
from dataclasses import replace

from netprobe.control import dialer, session_errors
from netprobe.control.dialer import NotReached
from netprobe.control.greeting import Answer, Credentials, Ending, Hello
from netprobe.control.link import BEAT_S
from netprobe.control.place import Place
from netprobe.support.ports import port_holder
from netprobe.support.waiting import in_thread


async def explain_busy_port(place: Place, hello: Hello, credentials: Credentials, error: OSError) -> Ending:
    """Explain why node 0 cannot listen on the master port. Another hub, of this job or another, may hold it."""
    if error.errno != errno.EADDRINUSE:
        return session_errors.master_port_busy(place, f"the system ({error.strerror})")
    busy = session_errors.master_port_busy(place, await in_thread(port_holder, place.master_port))
    here = [(int(socket.AF_INET), ("127.0.0.1", place.master_port))]
    try:
        connection = await asyncio.wait_for(dialer.reach(here, hello, credentials), 3 * BEAT_S)
    except (NotReached, asyncio.TimeoutError):
        return busy
    connection.writer.close()
    answer = connection.greeted.answer
    if answer.kind == "stranger":
        return replace(busy, findings=busy.findings + session_errors.other_job(place, credentials.job_id).findings)
    return answer.ending or busy


async def call_master(place: Place, hello: Hello, credentials: Credentials) -> Answer | None:
    """Greet the hub at the master address, and return its answer, or None if there is none.

    The real node 0 reaches its own hub, and gets the answer `self`.
    """
    with contextlib.suppress(NotReached):
        connection = await dialer.reach(await dialer.resolve(place), hello, credentials)
        connection.writer.close()
        return connection.greeted.answer
    return None
