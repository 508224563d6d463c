import json

import pytest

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
    return Task.write(tmp_path_factory.mktemp("moe"), num_hidden_layers=3, moe_k=2, tie_word_embeddings=False)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Sharding stage 3 slices only what has over 2**20 elements: here the tied embedding and the fused gate and up."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 384, "vocab_size": 2736, "intermediate_size": 1368}
    return Task.write(tmp_path_factory.mktemp("wide"), **sizes, initializer_range=0.03)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
