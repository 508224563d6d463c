"""The files of a model folder: whether they are whole, and what they hold."""

import hashlib
import os
from pathlib import Path

from harness.models.config import config_file, read_json_object
from harness.models.families.family import SAFETENSORS, ModelFamily
from harness.models.headers import read_entries
from netprobe.support.digests import digest, file_digest
from netprobe.support.errors import DamagedError, InputError

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
)
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def weight_files(folder: Path, family: ModelFamily) -> list[Path]:
    return _first_present(folder, family.weight_files)


def _first_present(folder: Path, choices: tuple[str, ...]) -> list[Path]:
    found = next((folder / name for name in choices if (folder / name).exists()), None)
    if found is None:
        looked_for = ", ".join(dict.fromkeys(choices))
        raise InputError(f"model.path: {folder} holds no weights: looked for {looked_for}. Fetch the whole model.")
    if found.suffix != ".json":
        return [found]
    names = read_json_object(found).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise InputError(f"{found}: there is no weight_map. Fetch the file again.")
    return [folder / name for name in sorted(set(map(str, names.values())))]


def check_weights(folder: Path, family: ModelFamily) -> None:
    """Refuse weight files that are missing or cut short, before any worker starts to load them."""
    for path in weight_files(folder, family):
        try:
            size = path.stat().st_size
            with path.open("rb") as file:
                if file.read(8) == b"version ":
                    raise InputError(f"{path}: this is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
                if path.suffix == ".safetensors":
                    whole = bool(read_entries(path)[0])
                else:
                    file.seek(max(size - 1, 0))
                    whole = path.suffix != ".pdparams" or file.read(1) == b"."  # a pickle's last opcode
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}. Fetch the whole model.") from None
        except DamagedError:
            whole = False
        if not whole:
            raise InputError(f"{path}: the file is cut off or damaged ({size} bytes). Fetch it again.")


def tokenizer_digest(folder: Path) -> str:
    return digest({name: file_digest(folder / name) for name in _TOKENIZER_FILES if (folder / name).exists()})


def model_digest(folder: Path, family: ModelFamily) -> str:
    """Hash a model for a run's identity."""
    return content_digest(folder, _first_present(folder, family.identifying_files))


def content_digest(folder: Path, weights: list[Path]) -> str:
    """The weights may be 600 GB, so this reads samples of them, which any training changes."""
    samples = hashlib.sha256()
    for path in weights:
        samples.update(_samples(path))
    return digest([read_json_object(config_file(folder)), tokenizer_digest(folder), samples.hexdigest()])


def file_digests(folder: Path) -> dict[str, str]:
    """Hash what `model_digest` reads of a decoder's folder, file by file."""
    digests = {"config.json": digest(read_json_object(config_file(folder)))}
    digests |= {name: file_digest(folder / name) for name in _TOKENIZER_FILES if (folder / name).exists()}
    return digests | {path.name: digest(_samples(path).hex()) for path in _first_present(folder, SAFETENSORS)}


def _samples(path: Path) -> bytes:
    try:
        last = max(path.stat().st_size - _SAMPLE_BYTES, 0)
        with path.open("rb", buffering=0) as file:
            starts = (last * index // (_SAMPLES - 1) for index in range(_SAMPLES))
            return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Fetch the whole model.") from None
