"""Real pretrained weights on two nodes. SmolLM2 has the architecture of a dense ERNIE 4.5, and stands in for it."""

import json
import shutil
import sys

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import pytest
import yaml
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from tests.rigs.pods import Pods
from tests.training.rig import evaluations_of, logs

pytestmark = [pytest.mark.paddle, pytest.mark.pods, pytest.mark.slow]

# Model-written. The model knows the capitals; what it has to learn is the form of the reply.
TRAIN = "France Paris,Japan Tokyo,Italy Rome,Egypt Cairo,Spain Madrid,China Beijing,Peru Lima,Kenya Nairobi"
HELD_OUT = "Germany Berlin,Russia Moscow,Greece Athens,Norway Oslo"


def convert_smollm2(folder):
    """ERNIE rotates neighbouring dimensions of a head, where Llama pairs its two halves."""
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    folder.mkdir()
    for name in files[:-1]:
        shutil.copyfile(f"{source}/{name}", folder / name)
    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    config |= {"model_type": "ernie4_5", "architectures": ["Ernie4_5ForCausalLM"], "head_dim": head_dim}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(f"{source}/model.safetensors")
    for name, array in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights[name] = array.reshape(-1, 2, head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_capitals(path, pairs):
    records = [
        [
            {"role": "system", "content": "Answer."},
            {"role": "user", "content": f"What is the capital of {country}?"},
            {"role": "assistant", "content": f"capital={city};"},
        ]
        for country, city in map(str.split, pairs.split(","))
    ]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in records))


def test_finetuning_on_two_nodes_improves_held_out_records(reference, tmp_path):
    convert_smollm2(tmp_path / "base")
    write_capitals(tmp_path / "train.jsonl", TRAIN)
    write_capitals(tmp_path / "eval.jsonl", HELD_OUT)
    recipe = {
        "output_dir": "run",
        "parallel": {"pp": 2},
        "model": {"path": "base"},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "max_length": 72},
        "train": {"max_steps": 6, "global_batch_size": 2, "learning_rate": 2e-4},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    with Pods(2, tmp_path) as pods:
        for node in pods.run_all([sys.executable, "-m", "harness.run", "recipe.yaml"], timeout=900):
            assert node.returncode == 0, node.output + logs(tmp_path / "run")
    before, after = (
        reference.ask("evaluate", model=tmp_path / model, data=tmp_path / "eval.jsonl")
        for model in ("base", "run/model")
    )
    print(f"held-out loss {before:.3f} -> {after:.3f}")
    assert after == pytest.approx(evaluations_of(tmp_path / "run")[-1][1], abs=2e-4)
    assert after < before / 4
    shutil.rmtree(tmp_path / "run")  # two gigabytes
