"""A weights file builds arrays and nothing else. The test files are written by the libraries themselves."""

import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness.examples.tiny_encoder import write_tiny_encoder
from harness.models.families import FAMILIES
from harness.models.folder import model_digest, weight_files
from harness.models.pickled_arrays import read_pickled_arrays
from netprobe.support.errors import InputError
from tests.data.rig import write_recipe, write_records
from tests.paddlenlp.rig import needs_paddlenlp
from tests.rigs.commands import PADDLENLP_PYTHON, REFERENCE_PYTHON, free_port, run_module

VALUES = np.arange(6, dtype="float32").reshape(2, 3)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def write_pickle(path, content):
    if path.suffix == ".bin":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(content, protocol=2))
    else:
        path.write_bytes(pickle.dumps(content))
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_arrays_in_every_protocol(tmp_path, protocol):
    arrays = {"c": VALUES, "f": VALUES.T, "big": VALUES.astype(">f8"), "none": VALUES[:0], "half": VALUES.astype("f2")}
    (path := tmp_path / "w.pdparams").write_bytes(pickle.dumps(arrays | {"step": np.int64(3)}, protocol))
    assert {name: a.tolist() for name, a in read_pickled_arrays(path).items()} == {
        name: a.tolist() for name, a in arrays.items()
    }


@pytest.mark.parametrize("name", ["w.pdparams", "w.bin"])
def test_anything_else_is_refused_and_not_run(tmp_path, name):
    mark = str(tmp_path / "ran")
    for other in (Calls(os.mkdir, mark), Calls(eval, f"open({mark!r}, 'w')"), np.array([None], object)):
        with pytest.raises(InputError, match="may hold only arrays"):
            read_pickled_arrays(write_pickle(tmp_path / name, {"w": VALUES, "other": other}))
    assert not os.path.exists(mark)


@pytest.mark.parametrize("name", ["w.pdparams", "w.bin"])
def test_a_damaged_file_is_named(tmp_path, name):
    path = write_pickle(tmp_path / name, {"w": VALUES})
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=f"{name}: the weights cannot be read"):
        read_pickled_arrays(path)


def test_safetensors_are_preferred_and_the_folder_is_still_the_same_model_for_a_stored_run(tmp_path):
    folder = write_tiny_encoder(tmp_path, corpus=["good"], num_hidden_layers=1)
    write_pickle(folder / "model_state.pdparams", {"w": VALUES})
    assert weight_files(folder, FAMILIES["ernie3"]) == [folder / "model.safetensors"]
    with_both = model_digest(folder, FAMILIES["ernie3"])
    (folder / "model.safetensors").unlink()
    assert model_digest(folder, FAMILIES["ernie3"]) == with_both


PADDLE_SAVES = """
import paddle
values = paddle.arange(6, dtype="float32").reshape([2, 3])
paddle.save({"w": values, "t": values.T}, "state.pdparams", protocol=2)
turned = paddle.to_tensor(values.numpy().T.copy())
paddle.save({"w": values, "t": turned.value().get_tensor(), "more": [values]}, "objects.pdparams")
"""
TORCH_SAVES = """
import torch
values = torch.arange(-1.0, 6)[1:].reshape(2, 3)
state = torch.nn.Identity().state_dict()
state.update(w=torch.nn.Parameter(values), t=values.T)
torch.save(state, "pytorch_model.bin")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("python", "script"), [(PADDLENLP_PYTHON, PADDLE_SAVES), (REFERENCE_PYTHON, TORCH_SAVES)], ids=["paddle", "torch"]
)
def test_what_the_libraries_save(tmp_path, python, script):
    if not python.exists():
        pytest.skip(f"needs {python}; see `make test`")
    (tmp_path / "save.py").write_text(script)
    result = run_module("save", cwd=tmp_path, python=python)
    assert result.returncode == 0, result.stdout
    paths = [*tmp_path.glob("*.pdparams"), *tmp_path.glob("*.bin")]
    assert paths
    for path in paths:
        arrays = read_pickled_arrays(path)
        assert (arrays["w"].tolist(), arrays["t"].tolist()) == (VALUES.tolist(), VALUES.T.tolist())


@pytest.mark.slow
@pytest.mark.paddle
@needs_paddlenlp
def test_a_model_of_paddlenlps_own_is_fetched_and_loaded_without_running_its_pickle(tmp_path):
    """PaddleNLP's cache is filled, so nothing is downloaded."""
    name, mark = "ernie-3.0-nano-zh", tmp_path / "ran"
    cached = write_tiny_encoder(tmp_path / "ppnlp/models" / name, corpus=["good bad"], num_hidden_layers=1)
    shutil.copy(cached / "vocab.txt", cached / "ernie_3.0_nano_zh_vocab.txt")
    weights = load_file(cached / "model.safetensors")
    write_pickle(cached / "model_state.pdparams", weights | {"other": Calls(os.mkdir, str(mark))})
    write_records(tmp_path / "train.jsonl", [{"text": word, "label": word} for word in ("good", "bad")])
    recipe, env = write_recipe(tmp_path, name), {"PPNLP_HOME": tmp_path / "ppnlp", "HF_HUB_OFFLINE": 1}
    env["https_proxy"] = f"http://127.0.0.1:{free_port()}"
    result = run_module("harness.run", recipe, cwd=tmp_path, python=PADDLENLP_PYTHON, env=env)
    assert not mark.exists()
    assert (result.returncode, "may hold only arrays" in result.stdout) == (2, True), result.stdout
