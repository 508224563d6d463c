"""Building docker/Dockerfile with buildah, and running the image in namespaces. No registry or engine is needed."""

import json
import os
import shlex
import shutil
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.deploy.programs import check, program
from tests.rigs.commands import ROOT


@dataclass
class Image:
    root: Path
    config: dict

    def command(self, argv, mounts=None, env=None, cwd=None, as_pid_1=True):
        """For `Pods.start`, whose mount namespace keeps these mounts from the machine."""
        variables = dict(entry.split("=", 1) for entry in self.config["Env"]) | {"HOME": "/root"} | (env or {})
        steps = [["mount", "--rbind", f"/{name}", self.root / name] for name in ("dev", "sys")]
        steps.append(["mount", "-t", "proc", "proc", self.root / "proc"])
        for target, source in {"/etc/hosts": "/etc/hosts", **(mounts or {})}.items():
            inside = self.root / target.lstrip("/")
            steps.append(["mkdir", "-p", inside] if Path(source).is_dir() else ["touch", inside])
            steps.append(["mount", "--bind", source, inside])
        enter = [
            "env",
            "-i",
            f"--chdir={cwd or self.config['WorkingDir']}",
            *(f"{k}={v}" for k, v in variables.items()),
        ]
        steps.append(["exec", "chroot", self.root, *enter, *argv])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return [*["unshare", "--pid", "--fork"] * as_pid_1, "sh", "-c", script]


class Builder:
    def __init__(self, folder):
        if os.geteuid():
            pytest.skip("building images here needs root")
        self._folder = folder
        self._buildah = [program("buildah"), "--root", folder / "store", "--runroot", folder / "run"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for step in (["rm", "--all"], ["rmi", "--all", "--force"]):
            subprocess.run([*self._buildah, *step], capture_output=True, timeout=300)
        shutil.rmtree(self._folder, ignore_errors=True)

    def make_base(self):
        """Debian, which trusts the same certificates as this machine."""
        container, root = self._mounted("scratch")
        check(program("debootstrap"), "--variant=minbase", "bookworm", root)
        shutil.rmtree(root / "var/cache/apt/archives")
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/site-certificates.pem")
        settings = (
            "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "PIP_CERT=/etc/site-certificates.pem",
            "PIP_COMPILE=false",  # most of those files are never imported
        )
        check(*self._buildah, "config", *(f"--env={setting}" for setting in settings), container)
        check(*self._buildah, "commit", "--rm", container, "localhost/base")

    def build(self, tag, **arguments):
        flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        how = ["--pull-never", "--isolation=chroot", "--file=docker/Dockerfile", f"--tag=localhost/{tag}"]
        check(*self._buildah, "build", *how, *flags, ".", cwd=ROOT)
        described = json.loads(check(*self._buildah, "inspect", "--type=image", f"localhost/{tag}"))
        return Image(self._mounted(f"localhost/{tag}")[1], described["OCIv1"]["config"])

    def _mounted(self, image):
        container = check(*self._buildah, "from", "--pull-never", image).strip()
        return container, Path(check(*self._buildah, "mount", container).strip())
