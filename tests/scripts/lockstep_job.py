"""Ranks that step together over plain sockets, and fail as a real job's do, without the seconds that Paddle takes.

Usage: lockstep_job.py STEPS [RANK ACTION]. The action happens at step 3 of the first attempt.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def connect():
    if rank == 0:
        server = socket.create_server(("", master[1]))
        return [server.accept()[0] for _ in range(world - 1)]
    while True:
        try:
            return [socket.create_connection(master)]
        except OSError:
            time.sleep(0.05)


def barrier(peers):
    for peer in peers:
        peer.sendall(b".")
    for peer in peers:
        if not peer.recv(1):
            raise BrokenPipeError(32, "Broken pipe")


def crash_in_native_code(peers):
    for peer in peers:  # the echoes get a head start
        peer.close()
    time.sleep(1)
    ctypes.string_at(0)


def fail():
    raise ValueError("a bad batch")


def read_from_a_dead_disk():
    time.sleep(600)


def spin():
    while True:
        pass


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def save_slowly(seconds):
    for _ in range(seconds * 5):
        Path(f"big-{rank}").write_bytes(bytes(2**20))
        time.sleep(0.2)


def outgrow_a_mapping():
    import mmap

    with open(f"mapped-{rank}", "w+b") as file:
        file.truncate(4096)
        mapping = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        mapping[0] = 1


def save_and_leave(*_):
    time.sleep(0.5)
    Path(f"saved-{rank}").touch()
    os._exit(0)


signal.signal(signal.SIGTERM, save_and_leave)
# A daemon, in a session of its own and without our environment: the hardest kind to clean up.
subprocess.run("env -i setsid sleep 600 >/dev/null 2>&1 &", shell=True)
Path(f"pid-{rank}").write_text(str(os.getpid()))
peers = connect()
actions = {
    "segv": lambda: crash_in_native_code(peers),
    "raise": fail,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "bus": outgrow_a_mapping,
    "stall": read_from_a_dead_disk,
    "spin": spin,
    "leave": sys.exit,
    "compute": lambda: compute(7),
    "save": lambda: save_slowly(7),
    "eat": lambda: [b"x" * 2**24 for _ in range(64)],
}
for step in range(1, int(sys.argv[1]) + 1):
    barrier(peers)
    print(f"attempt {os.environ['HARNESS_RESTART_COUNT']} step {step}")
    if os.environ.get("TOUCH_HEARTBEAT"):
        Path(os.environ["HARNESS_HEARTBEAT_FILE"]).touch()
    if step == 3 and sys.argv[2:3] in ([str(rank)], ["all"]) and os.environ["HARNESS_RESTART_COUNT"] == "0":
        actions[sys.argv[3]]()
    time.sleep(0.1)
barrier(peers)
