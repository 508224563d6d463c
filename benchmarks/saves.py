"""How long a save of the 135M model pauses training, beside a plain write and flush of the same bytes."""

import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.large_jobs import events, write_recipe
from benchmarks.targets import at_most
from harness.runfolder.paths import read_metrics
from tests.rigs.commands import run_module
from tests.rigs.smollm2 import convert_smollm2

ROUNDS, SAVES, EVERY = 2, 3, 4


def plain_write_s(content: bytes, path: Path) -> float:
    started = time.monotonic()
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.monotonic() - started
    path.unlink()
    return seconds


def train(folder: Path, background: bool) -> tuple[list[float], list[float], float]:
    """Return each save's pause and whole time, and how much longer the steps after a save took in all."""
    shutil.rmtree(run_dir := folder / "run", ignore_errors=True)
    result = run_module("harness.run", "recipe.yaml", f"train.save_in_background={background}", cwd=folder)
    assert result.returncode == 0 and "will wait" not in result.stdout, result.stdout
    pauses = [row["seconds"] for row in events(run_dir, "pause") if row["phase"] == "save"][:SAVES]
    steps = [row["seconds"] for row in read_metrics(run_dir / "metrics.jsonl")]
    after = [steps[at : at + EVERY] for at in range(EVERY, len(steps), EVERY)]
    calm_s = median(each[-1] for each in after)  # by then the save is over
    writes = [row["seconds"] for row in events(run_dir, "checkpoint")][:SAVES]
    return pauses, writes, median(sum(each) - EVERY * calm_s for each in after)


def cell(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main() -> None:
    plain: list[float] = []
    pauses, writes, slower = ({False: [], True: []} for _ in range(3))
    with tempfile.TemporaryDirectory() as name:
        convert_smollm2((folder := Path(name)) / "base")
        write_recipe(folder, max_steps=EVERY * (SAVES + 1), save_steps=EVERY)
        for background in [False, True] * ROUNDS:
            paused, written, extra_s = train(folder, background)
            pauses[background] += paused
            writes[background] += written
            slower[background].append(extra_s)
            content = b"".join(path.read_bytes() for path in folder.glob("run/checkpoint-*/*"))
            plain += [plain_write_s(content, folder / "plain") for _ in range(2)]
            size, content = len(content), b""
        step_s = median(row["seconds"] for row in read_metrics(folder / "run/metrics.jsonl"))
    fore, back = median(pauses[False]) / median(plain), median(pauses[True]) / median(pauses[False])
    ratios = {
        False: f"{fore:.2f} of the plain write | {at_most(fore, 1.2)}",
        True: f"{back:.2f} of the foreground | {at_most(back, 0.25)}",
    }
    print(f"| {size / 1e9:.1f} GB; a step takes {step_s:.1f} s | pause, s (range) | ratio | target ", end="")
    print("| the next steps take longer by, s | on disk after, s |\n|---|---|---|---|---|---|")
    print(f"| plain write and flush | {cell(plain)} | | | | |")
    for background, title in ((False, "foreground save"), (True, "background save")):
        rest = f"{median(slower[background]):.2f} | {median(writes[background]):.2f}"
        print(f"| {title} | {cell(pauses[background])} | {ratios[background]} | {rest} |")


if __name__ == "__main__":
    main()
