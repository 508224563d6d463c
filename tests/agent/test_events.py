"""A child's events are checked when they arrive. A bad one costs only itself."""

import asyncio
import json
import sys

import pytest

from harness.agent.workers.children import Child, Children, Listener
from harness.protocol.events import parse_event
from netprobe.support.decoding import ProtocolError
from netprobe.support.redact import Redactor
from netprobe.support.waiting import first_of
from tests.rigs.commands import clean_env, read_json_lines, run_module

STEP = {"event": "step", "step": 1, "loss": 2.5, "learning_rate": 0, "grad_norm": None, "tokens": 8, "seconds": 0.5}


def sending(*lines):
    text = "".join(f"{line}\n" for line in lines)
    return [sys.executable, "-c", f"import os; os.write(int(os.environ['HARNESS_EVENTS_FD']), {text.encode()!r})"]


@pytest.mark.parametrize(
    "line",
    [
        "{",
        "[]",
        '"step"',
        '{"event": ["step"]}',
        '{"event": "dance"}',
        '{"event": "begin", "step": 0}',
        json.dumps(STEP | {"loss": "low"}),
    ],
)
def test_what_is_no_whole_event_is_refused(line):
    with pytest.raises(ProtocolError):
        parse_event(line.encode())


def test_a_bad_event_is_logged_and_the_rank_is_still_heard(tmp_path):
    result = run_module("harness.run", "--", *sending('{"event": "begin"}', json.dumps(STEP)), cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert [row["loss"] for row in read_json_lines(tmp_path / "runs/job/metrics.jsonl")] == [2.5]
    log = (tmp_path / "runs/job/node-0/worker-0.log").read_text()
    assert "skipped a bad event" in log
    assert "total_steps" in log


def test_a_bug_in_the_listener_is_raised_and_not_swallowed():
    async def main():
        listener = Listener(None, lambda child, event: {}["absent"], lambda child: None)
        children = Children([Child(0, sending(json.dumps(STEP)), clean_env())], listener, Redactor())
        await children.start()
        assert await first_of(children.bug, timeout_s=60)
        await children.kill()

    with pytest.raises(KeyError, match="absent"):
        asyncio.run(main())
