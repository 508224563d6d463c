"""`python -m harness.training.paddlenlp_engine.download NAME FOLDER`: fetches a model that PaddleNLP has built in."""

import shutil
import sys
from pathlib import Path

import paddle
from paddlenlp.transformers import ErnieConfig, ErnieModel, ErnieTokenizer
from paddlenlp.utils.download import resolve_file_path

from netprobe.support.errors import nearest_hint
from netprobe.support.files import staged


def main(name: str, folder: Path) -> None:
    if name not in (known := ErnieModel.pretrained_init_configuration):
        sys.exit(f"PaddleNLP has no built-in ERNIE of this name{nearest_hint(name, list(known))}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder, replace_folder=True) as draft:
        ErnieTokenizer.from_pretrained(name).save_pretrained(str(draft))
        ErnieConfig(**known[name]).save_pretrained(str(draft))
        # `ErnieModel.from_pretrained` would unpickle the weights, and so run any code in them.
        url = ErnieModel.pretrained_resource_files_map["model_state"][name]
        shutil.copyfile(resolve_file_path(name, [url], ""), draft / "model_state.pdparams")


if __name__ == "__main__":
    paddle.set_device("cpu")  # The cards are for the workers.
    main(sys.argv[1], Path(sys.argv[2]))
