"""An ordinary PaddleNLP Trainer script, which knows nothing of the harness. Runs in .venv-paddlenlp."""

import csv
import time
from dataclasses import dataclass

import paddle
from paddlenlp.data import DataCollatorWithPadding
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.transformers import AutoModelForSequenceClassification, AutoTokenizer


@dataclass
class ScriptArguments:
    model_name_or_path: str
    train_file: str
    preparation_seconds: float = 0


def main():
    script, training = PdArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
    paddle.set_device(training.device)
    with open(script.train_file, encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["label"] for row in rows})
    tokenizer = AutoTokenizer.from_pretrained(script.model_name_or_path)
    model = AutoModelForSequenceClassification.from_pretrained(script.model_name_or_path, num_labels=len(labels))
    examples = [{**tokenizer(row["text"]), "labels": labels.index(row["label"])} for row in rows]

    # Real data takes a while. On XPU the first collective then fetches its communicator's id from the store; gloo
    # goes to the store only for a new group.
    time.sleep(script.preparation_seconds)
    paddle.distributed.barrier(paddle.distributed.new_group())

    collator = DataCollatorWithPadding(tokenizer)
    trainer = Trainer(model=model, args=training, train_dataset=examples, data_collator=collator, tokenizer=tokenizer)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
