"""Recipes and prepared jobs for the tests of data and planning."""

import json

import yaml

from harness.data.batches import TrainingBatches
from harness.prepare.node import prepare
from harness.protocol.job import Job, Shape
from harness.recipe.load import load_recipe
from tests.rigs.commands import run_module

ONE_CPU = Shape(device="cpu", nnodes=1, nproc_per_node=1)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_records(path, records):
    path.write_text(json_lines(records), encoding="utf-8")
    return path


def write_recipe(folder, model, **sections):
    recipe = {"output_dir": str(folder / "run"), **sections}
    recipe["model"] = {"path": str(model), **sections.get("model_keys", {})}
    recipe["data"] = {"train": "train.jsonl", **sections.get("data", {})}
    recipe.pop("model_keys", None)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def make_job(folder, model, shape=ONE_CPU, **sections):
    return Job(recipe=load_recipe(write_recipe(folder, model, **sections), []), shape=shape)


def prepared_job(folder, model, **sections):
    job = make_job(folder, model, **sections)
    return job.model_copy(update={"prepared": prepare(job)})


def epoch(job, number=0):
    """The sequences of one epoch, without filling."""
    batches = TrainingBatches(job)
    steps = range(number * batches.steps_per_epoch + 1, (number + 1) * batches.steps_per_epoch + 1)
    return [sequence for step in steps for sequence in batches.sequences(step) if sequence.examples]


def run_preparation(job, folder, *arguments, env=None, **options):
    """As the agent starts it, with the events in the output."""
    file = folder / f"job-{job.node_rank}.json"
    file.write_text(job.model_dump_json())
    return run_module(
        "harness.prepare", file, *arguments, cwd=folder, env={"HARNESS_EVENTS_FD": 1, **(env or {})}, **options
    )


def events(result, kind):
    lines = [line[line.index('{"event"') :] for line in result.stdout.splitlines() if '{"event"' in line]
    return [event for event in map(json.loads, lines) if event["event"] == kind]
