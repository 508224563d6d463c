"""`explain` on logs as people have them."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import pytest

from harness.diagnosis.classify import classify, is_dying
from harness.diagnosis.explain import explain
from tests.diagnosis.logs import (
    BROKEN_PIPE,
    FRAMES,
    KERNEL_EXCEPTION,
    OUT_OF_MEMORY,
    PEER_GONE,
    labelled,
    paddle_summary,
    raised,
    steps,
    torchrun_summary,
)
from tests.rigs.commands import clean_env

PROSE = [
    "",
    "Versions:",
    *(f"package-{name}  1.0" for name in range(60)),
    "epochs: 3",
    "Any idea? It worked last week.",
]
LABELS = {
    "kubectl": "[pod/trainer-{0}/main] ",
    "kubectl with times": "[pod/trainer-{0}/main] 2031-02-03T08:00:00.123456789Z ",
    "pytorch": "[rank{0}]: ",
    "torchrun --tee": "[default{0}]:[rank{0}]: ",
    "slurm": " {0}: ",
    "mpirun": "[1,{0}]<stderr>:",
    "mpirun with times": "Mon Feb  3 08:00:00 2031[1,{0}]<stderr>:",
    "pdsh": "192.0.2.{0}: ",
    "compose": "trainer-{0}  | ",
    "ray": "(Worker pid=40{0}) ",
}
FORMS = {
    "plain": lambda lines: lines,
    "in a ticket": lambda lines: ["It dies like this:", "```", *lines, "```", *PROSE],
    "quoted": lambda lines: labelled("> ", lines),
    "indented": lambda lines: labelled("    ", lines),
    "no indentation": lambda lines: [line.strip() for line in lines],
    "double spaced": lambda lines: [part for line in lines for part in (line, "")],
    "one line": lambda lines: ["It says " + " ".join(line.strip() for line in lines)],
    "one line with labels": lambda lines: [" ".join(labelled("[rank2]: ", lines))],
    "in a JSON string": lambda lines: [json.dumps({"level": "error", "message": "\n".join(lines)})],
    "docker's JSON": lambda lines: [json.dumps({"log": line + "\n", "stream": "stderr"}) for line in lines],
    "times": lambda lines: [f"2031-02-03 08:00:{n % 60:02d},5 {line}" for n, line in enumerate(lines)],
    "syslog": lambda lines: [f"Feb  3 08:00:{n % 60:02d} host run[12]: {line}" for n, line in enumerate(lines)],
    "a logger": lambda lines: [f"<{n + 9}|job.train|E> {line}" for n, line in enumerate(lines)],
    "colours": lambda lines: [f"\x1b[31m{line}\x1b[0m" for line in lines],
    "after a progress bar": lambda lines: [" 40%|####  | 4/10\r 50%|##### | 5/10" + lines[0], *lines[1:]],
    **{name: lambda lines, label=label: labelled(label.format(1), lines) for name, label in LABELS.items()},
}


@pytest.fixture
def explained(tmp_path):
    def run(*logs):
        for index, lines in enumerate(logs):
            (tmp_path / f"workerlog.{index}").write_text("\n".join(lines) + "\n")
        return explain([tmp_path / f"workerlog.{index}" for index in range(len(logs))])

    return run


def cause(text):
    return next((line for line in text.splitlines() if line.startswith("error [")), "")


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_does_not_change_its_cause(form, explained):
    assert "raised KeyError: 'mesh'" in cause(explained(FORMS[form](raised("KeyError: 'mesh'"))))
    assert "[device-oom]" in cause(explained(FORMS[form]([*OUT_OF_MEMORY, *torchrun_summary(1, 1)])))
    assert "rank 9: was killed by SIGKILL" in cause(explained(FORMS[form](torchrun_summary(9, -9))))
    assert re.search(r"\[store-connection-cut\].* in `fleet.init`", cause(explained(FORMS[form](BROKEN_PIPE))))
    assert not cause(explained(FORMS[form](steps(50))))


@pytest.mark.parametrize("label", ["", *LABELS.values()], ids=["no labels", *LABELS])
def test_interleaved_ranks(label, explained):
    ranks = [labelled(label.format(rank), lines) for rank, lines in enumerate([PEER_GONE, raised("KeyError: 5")] * 2)]
    mixed = [line for lines in zip(*ranks[:3], strict=True) for line in lines]
    assert "raised KeyError: 5" in cause(explained(mixed))


def test_other_ranks_steps_do_not_hide_a_failure(explained):
    text = explained([*labelled("3: ", raised("KeyError: 5")), *labelled("0: ", steps(5000))])
    assert cause(text) == "error [worker-error] rank 3: raised KeyError: 5"


@pytest.mark.parametrize("exception", ["queue.Empty", "Stop: early", "socket.timeout: late", "AssertionError"])
def test_an_exception_may_have_any_name(exception, explained):
    for form in ("plain", "no indentation"):
        assert cause(explained(FORMS[form](raised(exception)))).endswith(f"raised {exception}")


WORDS = {-9: "Killed", -11: "Segmentation fault"}
SUMMARIES = {
    "torchrun": (torchrun_summary, "rank 3"),
    "paddle": (paddle_summary, "rank 3"),
    "deepspeed": (lambda _, code: [f"[ERROR] ['python', {'a, ' * 4000}] exits with return code = {code}"], ""),
    "mpirun": (
        lambda rank, code: [
            f"mpirun noticed that process rank {rank} with PID 8 on node b exited on",
            f"signal {-code}.",
        ],
        "rank 3",
    ),
    "slurm": (lambda rank, code: [f"srun: error: b: task {rank}: {WORDS[code]}"], "rank 3"),
    "shell": (lambda _, code: [f"run.sh: line 4:  88 {WORDS[code]}  python a.py"], ""),
    "shell in Chinese": (lambda _, code: [{-9: "已杀死", -11: "段错误 (核心已转储)"}[code]], ""),
}


@pytest.mark.parametrize("launcher", SUMMARIES)
def test_a_launcher_gives_the_rank_and_the_signal_but_is_never_the_cause(launcher, explained):
    summary, rank = SUMMARIES[launcher]
    text = explained([*steps(3), *PEER_GONE, *summary(3, -9)])
    assert re.search(f"{rank}:? ?was killed by SIGKILL, most likely for lack of host memory", cause(text))
    assert "counted" not in text
    assert "SIGSEGV" in cause(explained(summary(3, -11)))
    lines = [*OUT_OF_MEMORY, *FRAMES, *summary(3, -11)]
    assert "[device-oom]" in cause(explained(lines))
    assert classify(lines, 1).code == "device-oom"


def test_a_summary_alone_names_the_log_to_fetch(explained):
    text = explained(paddle_summary(5, 1))
    assert cause(text) == "error [worker-error] rank 5: exited with code 1"
    assert "not why" in text and "Fetch the whole output of rank 5, in out/workerlog.5." in text


MPIRUN_EXIT = [
    "a non-zero exit code. Per user-direction, the job has been aborted.",
    "the job to be terminated. The first process to do so was:",
    "",
    "  Process name: [[700,1],6]",
    "  Exit code:    3",
]
GONE_CHILD = raised("ProcessLookupError: [Errno 3] No such process", "os.killpg(child, 9)")


@pytest.mark.parametrize(
    ("lines", "fetch"),
    [
        (MPIRUN_EXIT, "rank 6."),
        (MPIRUN_EXIT[:1], "the rank that failed."),
        (["ERROR Worker proc VllmWorker-2 died unexpectedly"], "rank 2."),
        (["ERROR Failed to launch worker processes, check out/w.* now", *GONE_CHILD], "the rank that failed, in out/w"),
    ],
)
def test_other_summaries_alone(lines, fetch, explained):
    text = explained(lines)
    assert "not why" in text and f"Fetch the whole output of {fetch}" in text
    assert "raised KeyError" in cause(explained([*raised("KeyError: 5"), *lines]))


@pytest.mark.parametrize("wording", ["`Process abort signal`", "A serious error (Process abort signal)"])
def test_a_crash_in_paddle_shows_its_reason_and_its_innermost_frames(wording):
    rule, frames = "-" * 22, [f"{number}   phi::Kernel{number}(int)" for number in range(200)]
    lines = ["free(): invalid size", "", rule, "C++ Traceback (most recent call last):", rule, *frames, ""]
    failure = classify([*lines, rule, "Error Message Summary:", rule, f"FatalError: {wording} is detected"], None)
    assert (failure.signal, failure.exception, failure.log[0]) == ("SIGABRT", None, "free(): invalid size")
    assert frames[-1] in failure.log and frames[0] not in failure.log


def test_an_error_that_was_survived_once_can_still_be_the_cause(explained):
    lines = [*OUT_OF_MEMORY, *steps(500), *OUT_OF_MEMORY, *FRAMES, *torchrun_summary(1, -6)]
    assert "[device-oom]" in cause(explained(lines))


def test_the_workers_log_explains_the_launchers(explained):
    text = explained(paddle_summary(2, -6), PEER_GONE, [KERNEL_EXCEPTION, "terminate called after throwing"])
    assert re.match(r"First cause, in \S+workerlog.2:\nerror \[device-error\] rank 2: ", text)


@pytest.mark.parametrize(
    ("lines", "fetch"),
    [
        (BROKEN_PIPE, "Fetch rank 0's log"),
        (PEER_GONE, "Fetch the other ranks' logs"),
        (["[rank1]:[E] caught collective operation timeout", "terminate called after throwing", *FRAMES], "stalled"),
    ],
)
def test_a_follow_on_error_alone_says_which_log_to_fetch(lines, fetch, explained):
    heading = explained(lines).splitlines()[0]
    assert heading.startswith("This is a follow-on error. It follows from") and fetch in heading


CHAINED = "During handling of the above exception, another exception occurred:"
READER = raised("SystemError: (Fatal) Blocking queue is killed because the data reader raises an exception.")


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        (
            ["[XCCL] host b addr_window check failed", *labelled("[rank1]: ", raised("ValueError: code=1"))],
            "addr_window",
        ),
        (["param 1 data alloc failed", *raised("RuntimeError: bkcl_init_rank failed")], "card's memory"),
        (["param 1 data alloc failed", *steps(3), *raised("KeyError: 1")], "^raised KeyError"),
        (["ModuleNotFoundError: No module named 'apex'", *raised("KeyError: 1")], "^raised KeyError"),
        ([*raised("KeyError: 1"), "warning: Connection reset while flushing metrics"], "^raised KeyError"),
        ([*raised("KeyError: 1", "log('CUDA out of memory')")], "^raised KeyError"),
        ([*raised("KeyError: 1"), *steps(10)], "^raised KeyError"),
        ([*OUT_OF_MEMORY, *steps(40), *PEER_GONE], "another rank"),
        ([*OUT_OF_MEMORY, "", CHAINED, "", *raised("RuntimeError: the step failed")], "card's memory"),
        ([*raised("ModuleNotFoundError: a"), CHAINED, *raised("KeyError: 1")], "^raised KeyError"),
        (["Exception in thread reader:", *raised("IndexError: 7"), *READER], "^raised IndexError"),
        (raised("RuntimeError: NCCL error\nLast error:\nibv_create_cq failed: Cannot allocate memory"), "memlock"),
        (["Exception ignored in: <file>", "BrokenPipeError: [Errno 32] Broken pipe", "Segmentation fault"], "SIGSEGV"),
        (["api:Received 1 death signal, shutting down workers"], "killed by SIGHUP"),
        (["ERROR: Memory map failed when create shared memory."], "shared memory ran out"),
        (GONE_CHILD, "^raised ProcessLookupError"),
        (["xpu_malloc(8) failed", *raised("OSError: add XDNN Error, XDNN_RUNTIME_ERROR")], "card's memory"),
        ([KERNEL_EXCEPTION, *steps(40), *PEER_GONE], "kernel failed"),
        (["[ 90.1] KLRM: Xid (PCI:0000:4B:00): 0, KL_XID_KERNEL_EXCEPTION"], r"kernel failed.*bus id 0000:4b:00"),
    ],
)
@pytest.mark.parametrize("exit_code", [None, 1])
def test_which_of_several_errors_is_the_cause(lines, says, exit_code):
    assert re.search(says, classify(lines, exit_code).message)


@pytest.mark.parametrize(
    "lines",
    [
        [*steps(5), "Exception ignored in: <function close>", *raised("BrokenPipeError: [Errno 32] Broken pipe")],
        ["download failed, retrying", *raised("ConnectionResetError: Connection reset"), *steps(3)],
        ["Warning: Connection refused, retrying", *steps(1)],
        ["XPU out of memory; halving the batch", *steps(2)],
        [*OUT_OF_MEMORY, *steps(3), "Training completed."],
        ["Retry to connect to a:1 while the server is not yet listening.", "Successfully connected to a:1"],
        ["LAUNCH INFO 2031-02-03 08:00:02,000 Pod completed", "LAUNCH INFO 2031-02-03 08:00:02,000 Exit code 0"],
        ["[ 2.0] KLRM: (PCI:0000:4b:00): [INFO] probe done", "[WARN][XCCL] xccl version: 1 [rdma]"],
        ["eval error_rate=0.02 failures: 0 timeout=700", "HTTP status=700", "Killed 0 stale jobs"],
    ],
)
def test_a_healthy_log_gets_no_cause(lines, explained):
    assert not cause(explained(lines))


def test_an_unknown_error_is_shown_but_not_called_a_cause(explained):
    text = explained(["[ERROR] slow disk", *steps(3), "[ERROR] the licence server is away", "bye"])
    assert not cause(text) and "| [ERROR] the licence server is away" in text and "slow disk" not in text


def test_an_error_that_the_job_survived_is_mentioned(explained):
    assert "most likely handled: RuntimeError: XPU out of memory" in explained([*OUT_OF_MEMORY, *steps(5000)])


@pytest.mark.parametrize(("counted", "code", "says"), [(True, "host-oom", "lack"), (False, "worker-signal", "counted")])
def test_the_count_of_oom_kills_is_used_if_it_was_read(counted, code, says):
    failure = classify(steps(3), -9, counted)
    assert failure.code == code and says in failure.message + failure.fix
    assert classify(torchrun_summary(1, -9), 1, counted).code == code


def test_a_live_worker_is_dying_only_if_an_error_ends_its_output():
    assert is_dying(OUT_OF_MEMORY) and is_dying(["Fatal Python error: Segmentation fault"])
    assert not is_dying([*OUT_OF_MEMORY, *steps(2)]) and not is_dying(steps(2))


def piped(data, *arguments):
    command = [sys.executable, "-m", "harness", "explain", *arguments]
    return subprocess.run(command, input=data, capture_output=True, env=clean_env(), timeout=120)


def test_standard_input():
    data = "\n".join(OUT_OF_MEMORY).encode()
    for result in (piped(data), piped(gzip.compress(data), "-")):
        assert result.stdout.startswith(b"First cause, in standard input:\nerror [device-oom]")
    empty = piped(b"")
    assert (empty.returncode, b"standard input is empty" in empty.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "one line"])
def test_a_cause_far_from_both_ends_is_found_in_bounded_memory(separator, tmp_path):
    """The follow-on errors after the cause are longer than all the memory that is allowed."""
    noise = ("[W] send failed: Broken pipe " + "." * 1000 + separator) * 1000
    with (tmp_path / "a.log").open("w") as file:
        file.writelines(["\n".join(["", *steps(5000), KERNEL_EXCEPTION, ""]), *[noise] * 24])
    tracemalloc.start()
    try:
        text, peak = explain([tmp_path / "a.log"]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "[device-error]" in cause(text)
    assert peak < 20 * 2**20
