"""`--predict` beside the first release's sampling, which has no cache, and beside `transformers`."""

import ast
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.large_jobs import COMMAND, RELEASE, unpack_release
from benchmarks.targets import at_least
from benchmarks.training_runs import ENV, write_job
from tests.rigs.commands import REFERENCE_PYTHON, read_json_lines
from tests.rigs.nodes import LoopbackNodes

PROMPTS, TOKENS = 64, 128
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
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    recipe["train"] |= {"sample_prompts": texts, "sample_tokens": TOKENS}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def with_release(folder: Path) -> list[str]:
    with LoopbackNodes(1, folder) as nodes:
        agent = nodes.start(0, [*COMMAND, "output_dir=old"], {**ENV, "PYTHONPATH": folder / "release"})
        while (text := agent.output).count("before training: ") < PROMPTS:
            assert agent.returncode is None, text  # the release's own hang limit is the deadline
            time.sleep(0.1)
    return [ast.literal_eval(line.partition(" -> ")[2]) for line in text.split("\n") if "before training: " in line]


def with_predict(folder: Path) -> list[str]:
    flags = ["output_dir=new", "--predict", "ask.jsonl", "--max-new-tokens", str(TOKENS)]
    subprocess.run([*COMMAND, *flags], cwd=folder, env=ENV, stdout=sys.stderr, check=True)
    return [record["prediction"] for record in read_json_lines(folder / "new/predictions.jsonl")]


def with_transformers(folder: Path) -> list[str]:
    return json.loads(subprocess.check_output([REFERENCE_PYTHON, "-c", IN_TRANSFORMERS], cwd=folder, env=ENV))


def main() -> None:
    ways = {
        f"{RELEASE}, without a cache": with_release,
        "`--predict`": with_predict,
        "`transformers`": with_transformers,
    }
    seconds, texts = [], []
    with tempfile.TemporaryDirectory() as name:
        write_job(folder := Path(name))
        write_prompts(folder)
        unpack_release(folder)
        for answer in ways.values():
            started = time.monotonic()
            texts.append(answer(folder))
            seconds.append(time.monotonic() - started)
    print("| | seconds | times as fast | target | replies equal to `transformers`' |\n|---|---|---|---|---|")
    for (title, answer), took, own in zip(ways.items(), seconds, texts, strict=True):
        target = at_least(seconds[0] / took, 5) if answer is with_predict else ""
        equal = sum(ours == theirs for ours, theirs in zip(own, texts[-1], strict=True))
        print(f"| {title} | {took:.1f} | {seconds[0] / took:.1f} | {target} | {equal} of {PROMPTS} |")


if __name__ == "__main__":
    main()
