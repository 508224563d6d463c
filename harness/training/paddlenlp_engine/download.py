"""`python -m harness.training.paddlenlp_engine.download NAME FOLDER`: fetches a model that PaddleNLP has built in."""

import sys
from pathlib import Path

import paddle
from paddlenlp.transformers import ErnieModel, ErnieTokenizer

from netprobe.support.errors import nearest_hint
from netprobe.support.files import staged


def main(name: str, folder: Path) -> None:
    if name not in (known := ErnieModel.pretrained_init_configuration):
        sys.exit(f"PaddleNLP has no built-in ERNIE of this name{nearest_hint(name, list(known))}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder, replace_folder=True) as draft:
        ErnieTokenizer.from_pretrained(name).save_pretrained(str(draft))
        ErnieModel.from_pretrained(name).save_pretrained(str(draft))


if __name__ == "__main__":
    paddle.set_device("cpu")  # The cards are for the workers.
    main(sys.argv[1], Path(sys.argv[2]))
