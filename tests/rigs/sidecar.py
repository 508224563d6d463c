"""A transparent proxy like a service mesh's: it accepts at once, and closes connections that fall idle.

Usage: sidecar.py PORT IDLE_SECONDS
"""

import contextlib
import select
import socket
import struct
import sys
import threading

SO_ORIGINAL_DST = 80


def forward(client, idle_s):
    with client, contextlib.suppress(OSError):
        port, host = struct.unpack_from("!2xH4s", client.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16))
        with socket.create_connection((socket.inet_ntoa(host), port), 5) as server:
            while ready := select.select([client, server], [], [], idle_s)[0]:
                for end in ready:
                    if not (data := end.recv(65536)):
                        return
                    (server if end is client else client).sendall(data)


if __name__ == "__main__":
    listener = socket.create_server(("0.0.0.0", int(sys.argv[1])), backlog=512)
    print("ready", flush=True)
    while True:
        threading.Thread(target=forward, args=(listener.accept()[0], float(sys.argv[2])), daemon=True).start()
