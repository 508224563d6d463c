"""`python -m harness.training.paddlenlp_engine.download NAME FOLDER`: fetches a model that PaddleNLP has built in."""

import shutil
import sys
from pathlib import Path

import paddle
from paddlenlp.transformers import ErnieModel, ErnieTokenizer

from netprobe.support.errors import nearest_hint


def main(name: str, folder: Path) -> None:
    if name not in (known := ErnieModel.pretrained_init_configuration):
        sys.exit(f"PaddleNLP has no built-in ERNIE of this name{nearest_hint(name, list(known))}")
    partial = folder.with_name(f"{folder.name}.partial")
    ErnieTokenizer.from_pretrained(name).save_pretrained(str(partial))
    ErnieModel.from_pretrained(name).save_pretrained(str(partial))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


if __name__ == "__main__":
    paddle.set_device("cpu")  # The cards are for the workers.
    main(sys.argv[1], Path(sys.argv[2]))
