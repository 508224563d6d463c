"""`--predict` beside `transformers`."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.large_jobs import COMMAND
from benchmarks.training_runs import ENV, write_job
from tests.rigs.commands import REFERENCE_PYTHON, read_json_lines

PROMPTS, TOKENS, ROUNDS = 64, 128, 3
IN_TRANSFORMERS = f"""
import json, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained("base")
tokenizer = AutoTokenizer.from_pretrained("base", padding_side="left")
chats = [json.loads(line)["messages"] for line in open("ask.jsonl")]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|end_of_sentence|>")]
output = model.generate(**inputs, max_new_tokens={TOKENS}, do_sample=False, eos_token_id=stops)
print(json.dumps(tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1]:], skip_special_tokens=True)))
"""


def write_prompts(folder: Path) -> None:
    chance = random.Random(0)
    texts = ["n" + "".join(chance.choices("0123456789", k=chance.randint(1, 40))) for _ in range(PROMPTS)]
    records = (json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in texts)
    (folder / "ask.jsonl").write_text("".join(records))


def with_predict(folder: Path) -> list[str]:
    flags = ["output_dir=run", "--predict", "ask.jsonl", "--max-new-tokens", str(TOKENS)]
    subprocess.run([*COMMAND, *flags], cwd=folder, env=ENV, stdout=sys.stderr, check=True)
    return [record["prediction"] for record in read_json_lines(folder / "run/predictions.jsonl")]


def with_transformers(folder: Path) -> list[str]:
    return json.loads(subprocess.check_output([REFERENCE_PYTHON, "-c", IN_TRANSFORMERS], cwd=folder, env=ENV))


def main() -> None:
    ways = {"`--predict`": with_predict, "`transformers`": with_transformers}
    seconds: dict[str, list[float]] = {title: [] for title in ways}
    texts = {}
    with tempfile.TemporaryDirectory() as name:
        write_job(folder := Path(name))
        write_prompts(folder)
        for _ in range(ROUNDS):
            for title, answer in ways.items():
                started = time.monotonic()
                texts[title] = answer(folder)
                seconds[title].append(time.monotonic() - started)
            shutil.rmtree(folder / "run")
    print("| | seconds (range) | replies equal to `transformers`' |\n|---|---|---|")
    for title, took in seconds.items():
        equal = sum(ours == theirs for ours, theirs in zip(texts[title], texts["`transformers`"], strict=True))
        print(f"| {title} | {statistics.median(took):.1f} ({min(took):.1f}-{max(took):.1f}) | {equal} of {PROMPTS} |")


if __name__ == "__main__":
    main()
