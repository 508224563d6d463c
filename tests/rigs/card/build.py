"""Compiles plugin/ against an installed Paddle, once for each version of either."""

import fcntl
import functools
import hashlib
import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.rigs.commands import ROOT, clean_env, wait_until

_SOURCES = Path(__file__).with_name("plugin")
_CACHE = ROOT / ".card_cache"
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE")
_BUILD_TIMEOUT_S = 600
_FIND_PADDLE = (
    "from importlib.metadata import distribution as d; p = d('paddlepaddle'); print(p.version, p.locate_file(''))"
)


class Paddle(NamedTuple):
    version: str
    folder: Path


@functools.cache
def installed_paddle(python):
    """Read from the package's metadata, because importing Paddle takes seconds."""
    answer = subprocess.check_output([python, "-c", _FIND_PADDLE], env=clean_env(), text=True, timeout=60)
    version, packages = answer.strip().split(" ", 1)
    return Paddle(version, Path(packages) / "paddle")


def build_plugin(paddle):
    """Return a folder that holds the library and no other, since Paddle loads all that it finds there."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the stand-in card needs x86-64 Linux and g++")
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = _CACHE / f"{paddle.version}-{digest.hexdigest()[:16]}" / "libstand_in_card.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with (_CACHE / f"{library.parent.name}.lock").open("w") as lock:
        wait_until(lambda: _try_lock(lock), "another process to build the stand-in card", _BUILD_TIMEOUT_S)
        if not library.exists():
            _compile(paddle, library)
    return library.parent


def _try_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _compile(paddle, library):
    # No rpath: Paddle has loaded its libraries by then, so virtualenvs with the same version share one build.
    draft = _CACHE / f"{library.parent.name}.draft"
    command = ["g++", *_FLAGS, "-isystem", paddle.folder / "include", *sorted(_SOURCES.glob("*.cc")), "-o", draft]
    command += ["-L", paddle.folder / "libs", "-lphi_core", "-lcommon"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_BUILD_TIMEOUT_S)
    assert result.returncode == 0, result.stderr
    draft.rename(library)
