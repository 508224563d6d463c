"""Pieces of logs for the tests. All are model-written, in the shapes that Python, the libraries and launchers print."""

HEADER = "Traceback (most recent call last):"


def raised(exception, call="step()"):
    return [HEADER, '  File "/job/train.py", line 9, in <module>', f"    {call}", *exception.split("\n")]


def steps(count, first=0):
    return [
        f"step {step} loss {3 / (step + 1):.4f} tokens/s {9000 + step % 97}" for step in range(first, first + count)
    ]


def labelled(label, lines):
    return [label + line for line in lines]


def torchrun_summary(rank, code):
    return [
        f"E0203 08:00:01.000 51 api.py:80] failed (exitcode: {code}) local_rank: {rank % 8} (pid: 60)",
        *raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "raise ChildFailedError("),
        "Failures:",
        "[1]:",
        "  rank      : 0 (local_rank: 0)",
        "  exitcode  : -15 (pid: 59)",
        "Root Cause (first observed failure):",
        "[0]:",
        "  time      : 2031-02-03_08:00:01",
        "  host      : trainer-1",
        f"  rank      : {rank} (local_rank: {rank % 8})",
        f"  exitcode  : {code} (pid: 60)",
    ]


def paddle_summary(rank, code):
    return [
        "LAUNCH ERROR 2031-02-03 08:00:01,000 Container failed !!!",
        f"Container rank {rank} status failed cmd ['python', '-u', 'train.py'] code {code} log out/workerlog.{rank}",
        "env {'HOME': '/root', 'GLOO_TIMEOUT': '60', 'NOTE': 'Broken pipe'}",
        "LAUNCH INFO 2031-02-03 08:00:02,000 Exit code -15",
    ]


OUT_OF_MEMORY = raised("RuntimeError: XPU out of memory. Tried to allocate 6.00 GiB")
BROKEN_PIPE = raised("ValueError: (InvalidArgument) TCP send error. Details: Broken pipe.", "fleet.init(True)")
PEER_GONE = raised("RuntimeError: Connection closed by peer [192.0.2.7]:4100")
KERNEL_EXCEPTION = "XX: (pid 7,tid 8)fifo.cc:10:kl3ChannelCheckErrors failed, error set to 9, status= 719"
FRAMES = [f"frame #{number}: helper_{number}() + 0x40 (0x7f00{number:04x} in libcomm.so)" for number in range(3000)]
