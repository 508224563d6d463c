"""`python -m harness explain`: the first cause, from a run's folder or from plain logs."""

import codecs
import gzip
import os
import re
import sys
import zlib
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from harness.diagnosis.classify import classify
from harness.diagnosis.failure import FAILURE_VERSION, Failure, render_failure
from harness.diagnosis.signatures import STORE_NOT_LISTENING
from harness.recipe.encoding import UTF_8, guess_encoding
from harness.runfolder.paths import RunFolder, read_as
from harness.runfolder.state import read_state
from netprobe.render import render_findings
from netprobe.report import REPORT_VERSION, Report
from netprobe.support.errors import InputError
from netprobe.support.redact import Redactor
from netprobe.support.terminal import printable, show

_TAIL_BYTES = 2**20
_TAIL_LINES = 2000
_LOG_NAME = re.compile(r"workerlog\.[0-9]+(\.gz)?|.*\.(log|out|err|txt)(\.gz)?")
_TIME_PREFIX = re.compile(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+(Z|[+-][0-9:]+) (std(out|err) [FP] )?")
_LAUNCHER_VERDICT = re.compile(r"Container rank [0-9]+ status failed cmd .* code (-?[0-9]+) log (\S+)")


@dataclass(frozen=True)
class _Log:
    path: Path
    lines: list[str]
    failure: Failure | None


def explain(paths: list[Path]) -> str:
    recorded = _recorded_cause([RunFolder(path) for path in paths if RunFolder(path).node_ranks()])
    return Redactor(os.environ).text(recorded or _explain_logs([log for path in paths for log in _logs_in(path)]))


def _recorded_cause(folders: list[RunFolder]) -> str | None:
    """Return the latest failure that an agent recorded. Nodes without shared storage each have a folder."""
    if not folders:
        return None
    state = read_state(folders[0])
    causes: list[tuple[float, bool, str]] = []
    for folder, node in [(each, node) for each in folders for node in each.node_ranks()]:
        if failure := read_as(Failure, path := folder.failure(node), FAILURE_VERSION):
            causes.append((path.stat().st_mtime, failure.code == "save-failed", render_failure(failure)))
        if (report := read_as(Report, path := folder.preflight(node), REPORT_VERSION)) and not report.ok:
            errors = [finding for finding in report.findings if finding.severity == "error"]
            causes.append((path.stat().st_mtime, True, render_findings(errors)))
    if not causes:
        calm = {"finished": "The run finished", "stopped": "The run was stopped by a signal"}
        return f"{calm[state.state]}, and nothing failed." if state and state.state in calm else None
    _, needs_no_recovery, text = max(causes)
    if state and state.state != "failed" and not needs_no_recovery:
        return f"The run recovered from this, and is {state.state}:\n{text}"
    return text


def _logs_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    logs = sorted(file for file in path.rglob("*") if _LOG_NAME.fullmatch(file.name) and file.is_file())
    if not logs:
        raise InputError(f"{path} holds no run and no logs (workerlog.N, *.log, *.out); name the files")
    return [log for log in logs if log.name != "relay.log" and not log.name.startswith("stack-")]


def _read_tail(path: Path) -> list[str]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            head = file.read(_TAIL_BYTES)
            encoding = guess_encoding(iter([head]))
            text = ""
            blocks = chain([head], iter(lambda: file.read(_TAIL_BYTES), b""))
            for block in codecs.iterdecode(blocks, encoding, errors="replace"):
                text = text[-_TAIL_BYTES:] + block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if encoding != UTF_8:
        show(f"note: {path} is not UTF-8, and was read as {encoding.upper()}.", sys.stderr)
    lines = text.lstrip("\ufeff").replace("\xa0", " ").splitlines()[-_TAIL_LINES:]
    return [_TIME_PREFIX.sub("", printable(line[:2000])).rstrip() for line in lines if line.strip()]


def _explain_logs(paths: list[Path]) -> str:
    logs = [_Log(path, _read_tail(path), None) for path in dict.fromkeys(paths)]
    logs = [replace(log, failure=classify(log.lines, _exit_code_in(log.lines))) for log in logs]
    failed = [(log.path, log.failure) for log in logs if log.failure]
    # The launcher ends the other workers with SIGTERM once one has failed.
    echoes = [(path, failure) for path, failure in failed if failure.echo or failure.signal == "SIGTERM"]
    causes = [pair for pair in failed if pair not in echoes]
    if causes:
        # A signal kills at once; an exception elsewhere may be an echo that we do not know.
        path, first = min(causes, key=lambda pair: pair[1].signal is None)
        notes = [f"{_names([path for path, _ in echoes])} only echo it."] if echoes else []
        if others := [other for other, failure in causes if failure.message != first.message]:
            notes.append(f"{_names(others)} failed in another way; logs alone cannot tell which came first.")
        return "\n".join([f"First cause, in {path}:", render_failure(first), *notes])

    silent = [log.path for log in logs if not log.failure]
    if echoes:
        path, first = min(
            echoes, key=lambda pair: (pair[1].signal == "SIGTERM", pair[1].code != "store-connection-cut")
        )
        suspect = (
            f"No error ends {_names(silent)}: that rank may have stalled, or been killed (out of memory)."
            if silent
            else "Add the other nodes' logs, rank 0's above all."
        )
        verdict = f"Cannot tell what failed first: these logs hold only echoes. {suspect}"
        return f"{verdict}\nIn {path}:\n{render_failure(first)}"
    for log in logs:
        if re.search(STORE_NOT_LISTENING.pattern, "".join(log.lines[-1:])):
            waiting = STORE_NOT_LISTENING
            failure = Failure(waiting.code, None, None, waiting.meaning, waiting.fix, log=log.lines[-2:])
            return f"First cause, in {log.path}:\n{render_failure(failure)}"
    return (
        f"Cannot tell: no known failure shows in {_names(silent)}. If the job vanished, look for an OOM kill"
        " (`dmesg -T`, `kubectl describe pod`); if it hung, run it under `python -m harness.run -- COMMAND`."
    )


def _exit_code_in(lines: list[str]) -> int | None:
    """Find a SIGKILL in the output of Paddle's launcher. The killed worker's own log cannot show it."""
    codes = [int(found[1]) for found in map(_LAUNCHER_VERDICT.search, lines) if found]
    return codes[-1] if codes and codes[-1] == -9 else None


def _names(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:4])) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "")
