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


def written_by_transformers(folder, reference, **config):
    task = Task.write(folder)
    sizes = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
    reference.ask("write_random_model", folder=folder / "base", config=sizes | config)
    return task


@pytest.fixture(scope="session")
def llama(tmp_path_factory, reference):
    """Tied, with the RoPE scaling of Llama 3.1. Its limits are low enough to change every band of frequencies."""
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": rope}
    return written_by_transformers(tmp_path_factory.mktemp("llama"), reference, **config)


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory, reference):
    """With the YaRN that Qwen2.5's documents give for long texts, and config.json as transformers 4 wrote it."""
    task = written_by_transformers(tmp_path_factory.mktemp("qwen2"), reference, model_type="qwen2")
    config = json.loads((path := task.folder / "base/config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    path.write_text(json.dumps(config | {"rope_theta": 1e6, "rope_scaling": yarn, "sliding_window": 4}))
    return task


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory, reference):
    return written_by_transformers(tmp_path_factory.mktemp("qwen3"), reference, model_type="qwen3", head_dim=16)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
