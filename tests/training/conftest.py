import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.training.rig import Reference, Task


@pytest.fixture(scope="session")
def reference():
    reference = Reference()
    yield reference
    reference.close()


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Tied embeddings, three layers so that two stages are uneven, and config.json as transformers 5 writes it."""
    task = Task.write(tmp_path_factory.mktemp("dense"), num_hidden_layers=3, head_dim=16)
    path = task.folder / "base/config.json"
    config = json.loads(path.read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    path.write_text(json.dumps(config))
    return task


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """In a micro-batch of filling, the first of two ranks gets no token in layer 1, and the second none in layer 2."""
    task = Task.write(tmp_path_factory.mktemp("moe"), num_hidden_layers=3, moe_k=2, tie_word_embeddings=False)
    weights = load_file(path := task.folder / "base/model.safetensors")
    weights["model.embed_tokens.weight"][0] = 0  # so for filling, the router's bias alone chooses the experts
    for layer, sign in ((1, 1), (2, -1)):
        name = f"model.layers.{layer}.mlp.moe_statics.e_score_correction_bias"
        weights[name] = sign * np.sort(weights[name])
    save_file(weights, path, {"format": "pt"})
    return task


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Sharding stage 3 slices only what has over 2**20 elements: here the tied embedding and the fused gate and up."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 384, "vocab_size": 2736, "intermediate_size": 1368}
    return Task.write(tmp_path_factory.mktemp("wide"), **sizes, initializer_range=0.03)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
