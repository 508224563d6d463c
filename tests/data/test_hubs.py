"""Hub names, with Hugging Face's real client against a hub on loopback."""

import hashlib
import importlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import create_autospec

import pytest

from harness.models import hub
from harness.protocol.job import Shape
from harness.recipe.training import Model
from netprobe.support.errors import InputError
from tests.data.rig import chat, events, make_job, run_preparation, write_records
from tests.rigs.commands import free_port

COMMIT = "a" * 40


@pytest.fixture
def server(chat_model):
    files = {path.name: path.read_bytes() for path in chat_model.iterdir()} | {"model.onnx": b"unwanted"}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            if "/tree/" in self.path:
                listing = [{"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in files.items()]
            else:
                listing = {"id": "owner/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = files.get(name) or json.dumps(listing).encode()
            self.send_response(200 if "owner/tiny" in self.path else 404)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.server.fetched.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def fetch(job, folder, port):
    write_records(folder / f"{job.node_rank}.jsonl", [chat("a", "b")])
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_CACHE": folder / "hub", "HF_HOME": folder / "home"}
    return run_preparation(job, folder, env=env | {"HF_HUB_DISABLE_TELEMETRY": 1})


def test_nodes_that_share_a_cache_download_once_and_then_need_no_hub(tmp_path, server):
    jobs = [
        make_job(tmp_path, "owner/tiny", data={"train": f"{rank}.jsonl"}).model_copy(update={"node_rank": rank})
        for rank in range(2)
    ]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda job: fetch(job, tmp_path, server.server_port), jobs))
    assert [result.returncode for result in results] == [0, 0], results[0].stdout
    assert server.fetched.count("model.safetensors") == 1
    assert "model.onnx" not in server.fetched
    server.fetched.clear()
    assert events(fetch(jobs[0], tmp_path, server.server_port), "prepared") == events(results[1], "prepared")
    assert server.fetched == []


def test_an_impossible_layout_is_refused_before_the_weights_are_fetched(tmp_path, server):
    shape = Shape(device="cpu", nnodes=1, nproc_per_node=3)
    job = make_job(tmp_path, "owner/tiny", shape, parallel={"tp": 3}, data={"train": "0.jsonl"})
    assert "tp 3 does not divide" in events(fetch(job, tmp_path, server.server_port), "error")[0]["message"]
    assert "config.json" in server.fetched and "model.safetensors" not in server.fetched


@pytest.mark.parametrize(("reachable", "advice"), [(True, "answered 404. Check the name"), (False, "is offline")])
def test_a_failed_download_says_what_to_do(tmp_path, server, reachable, advice):
    result = fetch(make_job(tmp_path, "owner/absent"), tmp_path, server.server_port if reachable else free_port())
    assert result.returncode == 2
    assert advice in events(result, "error")[0]["message"]
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize(
    ("name", "client"),
    [("modelscope", "modelscope.hub.snapshot_download"), ("aistudio", "aistudio_sdk.snapshot_download")],
)
def test_the_other_hubs_are_called_as_their_clients_are_declared(tmp_path, chat_model, monkeypatch, name, client):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DOWNLOAD_SOURCE", name)
    module = importlib.import_module(client)
    download = create_autospec(module.snapshot_download, return_value=str(chat_model))
    monkeypatch.setattr(module, "snapshot_download", download)
    model = Model(path="PaddlePaddle/tiny")
    assert hub.local_folder(model) is None
    assert hub.fetch_weights(model, "paddleformers") == hub.local_folder(model).resolve() == chat_model
    assert "*.safetensors" in download.call_args.kwargs["allow_patterns"]


def test_an_unknown_download_source_is_refused(monkeypatch):
    monkeypatch.setenv("DOWNLOAD_SOURCE", "modelscop")
    with pytest.raises(InputError, match="DOWNLOAD_SOURCE is 'modelscop'"):
        hub.hub_of(Model(path="a/b"))
