"""Collect all wheels needed to install without a network. Run this with the Python version that the nodes have."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("setup.cfg", "pyproject.toml", "README.md", "harness", "netprobe", "recipes")
LIST = "requirements.txt"


def pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--progress-bar", "off"]).returncode:
        sys.exit("error: pip failed, for the reason above; the wheelhouse is as it was")


def copy_sources(folder: Path) -> Path:
    """Copy the sources into `folder` for a clean build.

    setuptools writes into the source folder, and would pack any files that an earlier build left there.
    """

    def left_out(parent: str, names: list[str]) -> list[str]:
        if Path(parent) == ROOT:
            return [name for name in names if name not in SOURCES]
        made_by_demo = ["model"] if Path(parent).parent == ROOT / "recipes" else []
        return ["__pycache__", *made_by_demo]

    return Path(shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out))


def glibc_minor_needed(wheel: Path) -> int:
    """Return the N of the oldest glibc 2.N that the wheel's tags allow, or 0 if they set no such limit."""
    tags = wheel.stem.rpartition("-")[2].split(".")
    return min(int(match[1]) if (match := re.match(r"manylinux_2_(\d+)", tag)) else 0 for tag in tags)


def replace_too_new(wheels: Path, glibc_minor: int) -> None:
    """Replace the wheels that need a newer glibc than the nodes have. pip chose them for this machine's glibc."""
    tags = [f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in range(glibc_minor, 4, -1)]
    tags.append(f"--platform=manylinux2014_{platform.machine()}")
    for wheel in sorted(wheels.glob("*.whl")):
        if glibc_minor_needed(wheel) > glibc_minor:
            name, version = wheel.name.split("-")[:2]
            wheel.unlink()
            pip("download", "--no-deps", "--only-binary=:all:", *tags, "--dest", wheels, f"{name}=={version}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the wheels go; an earlier wheelhouse there is replaced")
    parser.add_argument("--extras", default="xpu,paddleformers,monitor", help="a Paddle build and an engine")
    parser.add_argument("--paddle-xpu", default="paddlepaddle-xpu==3.3.0", help="a requirement, or a wheel's file")
    parser.add_argument("--paddle-index", default="https://www.paddlepaddle.org.cn/packages/stable/xpu-p800/")
    parser.add_argument("--glibc-minor", type=int, default=31, help="the nodes' glibc is at least 2.N")
    options = parser.parse_args()
    folder: Path = options.folder
    listed = folder / LIST
    ours = listed.is_file() and b"\nfleet-harness" in listed.read_bytes()
    if folder.exists() and not ours and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"error: {folder} holds something other than a wheelhouse of ours; name an empty or a new folder")

    extras = f"[{options.extras}]" if options.extras else ""
    with tempfile.TemporaryDirectory() as scratch:
        wheels, vendor = Path(scratch, "wheels"), Path(scratch, "vendor")
        if "xpu" in options.extras.split(","):
            # Download Paddle separately, so that neither index can supply a package that should come from the other.
            pip("download", "--no-deps", "--index-url", options.paddle_index, "--dest", vendor, options.paddle_xpu)
        project = copy_sources(Path(scratch, "source"))
        pip("wheel", "--wheel-dir", wheels, *vendor.glob("*.whl"), f"{project}{extras}")
        replace_too_new(wheels, options.glibc_minor)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        version = next(wheels.glob("fleet_harness-*")).name.split("-")[1]
        target = f"Python {'.'.join(platform.python_version_tuple()[:2])} on {platform.machine()}"
        listed.write_text(f"# For {target}, glibc 2.{options.glibc_minor}\nfleet-harness{extras}=={version}\n")
        for wheel in wheels.glob("*.whl"):
            shutil.move(wheel, folder)
    print(f"For {target}: pip install --no-index --find-links {folder} -r {listed}")


if __name__ == "__main__":
    main()
