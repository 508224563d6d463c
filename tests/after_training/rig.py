import json

from tests.rigs.commands import read_json_lines


def scores_in(console):
    return json.loads(console.splitlines()[-1])


def predictions_in(run_dir):
    return [record["prediction"] for record in read_json_lines(run_dir / "predictions.jsonl")]


def files_below(folder, but=()):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.relative_to(folder).parts[0] not in but]
    return {path: path.read_bytes() for path in paths}
