"""A job that reports through `harness.api`, and the servers on loopback that watch it."""

import contextlib
import json
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client.parser import text_string_to_metric_families

from tests.rigs.commands import ROOT

FOREVER = 2000
HOOK_SECRET = "k9Xw2Lq7Zp4Vb8Nc"


def api_job(*overrides, job):
    script = [sys.executable, ROOT / "tests/scripts/api_job.py", *job]
    return [sys.executable, "-m", "harness.run", "output_dir=run", *overrides, "--", *script]


def fetch(port, path="/metrics"):
    """The page, or an empty text if nothing answers yet."""
    with contextlib.suppress(OSError):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.read().decode()
    return ""


def scrape(port):
    """The samples by name, with the values of their labels in braces."""
    samples = (sample for family in text_string_to_metric_families(fetch(port)) for sample in family.samples)
    return {each.name + "".join(f"{{{value}}}" for value in each.labels.values()): each.value for each in samples}


@contextlib.contextmanager
def webhook():
    """Yields its Apprise URL, and the messages that it has got."""
    messages = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"json://127.0.0.1:{server.server_port}/{HOOK_SECRET}", messages
        finally:
            server.shutdown()
