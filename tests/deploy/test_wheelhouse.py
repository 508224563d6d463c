"""`make wheelhouse`, and an installation from it where there is no network at all."""

import shutil
import subprocess
import zipfile

import pytest
from packaging.utils import parse_wheel_filename

from tests.deploy.programs import TWO_WORKERS, check, losses, program
from tests.rigs.commands import ROOT
from tests.rigs.pods import Pods

pytestmark = [pytest.mark.deploy, pytest.mark.xdist_group("without-image")]


def make_wheelhouse(folder, **settings):
    settings |= {"WHEELHOUSE": folder, "PYTHON310": program("python3.10")}
    command = ["make", "wheelhouse", *(f"{name}={value}" for name, value in settings.items())]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)


def test_without_any_network_the_wheelhouse_installs_and_the_demo_trains(tmp_path):
    wheels, python = tmp_path / "wheel house", tmp_path / "venv/bin/python"
    made = make_wheelhouse(wheels, EXTRAS="cpu,paddleformers")
    assert made.returncode == 0, made.stderr
    too_new_for_ubuntu_20 = tuple(f"manylinux_2_{minor}_" for minor in range(32, 100))
    for wheel in wheels.glob("*.whl"):
        assert not all(tag.platform.startswith(too_new_for_ubuntu_20) for tag in parse_wheel_filename(wheel.name)[3])
    check(program("python3.10"), "-m", "venv", tmp_path / "venv")
    install = ["install", "--no-compile", "--no-index", "--find-links", wheels, "-r", wheels / "requirements.txt"]
    steps = [
        ["pip", "--isolated", *install],
        ["harness", "init"],
        ["harness.run", "demo.yaml", *TWO_WORKERS, "train.max_steps=30", "--local-nodes", "2"],
    ]
    with Pods(1, tmp_path, nics=("eth0",)) as pods:
        pods.ip(0, "link del eth0")
        for step in steps:
            ended = pods.start(0, ["env", "-i", f"HOME={tmp_path}", "PATH=/usr/bin:/bin", python, "-m", *step]).wait(
                600
            )
            assert ended.returncode == 0, ended.output

    curve = losses(tmp_path / "runs/demo")
    assert len(curve) == 30 and curve[-1] < curve[0] / 2
    assert "Finished at step 30" in (tmp_path / "runs/demo/report.html").read_text()
    assert "#SBATCH" in check(python, "-m", "harness", "slurm", "demo.yaml", cwd=tmp_path)
    for large in (wheels, tmp_path / "venv"):
        shutil.rmtree(large)


def test_the_xpu_build_comes_from_its_own_index_and_its_dependencies_from_the_usual_one(tmp_path):
    name = "paddlepaddle_xpu-3.3.0"
    (project := tmp_path / "index/paddlepaddle-xpu").mkdir(parents=True)
    (project / "index.html").write_text(f'<a href="{name}-py3-none-any.whl">a stand-in</a>')
    with zipfile.ZipFile(project / f"{name}-py3-none-any.whl", "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: paddlepaddle-xpu\nVersion: 3.3.0\nRequires-Dist: six\n"
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/RECORD", "")
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")

    made = make_wheelhouse(tmp_path / "wheels", EXTRAS="xpu", PADDLE_INDEX=project.parent.as_uri())

    assert made.returncode == 0, made.stderr
    names = {wheel.name.split("-")[0] for wheel in (tmp_path / "wheels").glob("*.whl")}
    assert {"paddlepaddle_xpu", "six", "fleet_harness"} <= names and "paddlepaddle" not in names


def test_a_folder_with_other_content_is_left_alone(tmp_path):
    (tmp_path / "mine.whl").touch()
    made = make_wheelhouse(tmp_path)
    assert made.returncode and "name an empty or a new folder" in made.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.whl"]
