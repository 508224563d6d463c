"""Real pretrained weights. SmolLM2 135M has the architecture of a dense ERNIE 4.5, and stands in for it."""

import json
import shutil

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file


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
