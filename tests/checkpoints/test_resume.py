"""Which checkpoint a job resumes from, and which are pruned, on real folders."""

import json
import shutil

import pytest

from harness.checkpoints.folder import Manifest, SavedFile, checkpoint_dir, layout_of, partial_dir, prune, saved_steps
from harness.checkpoints.resume import agree, survey
from harness.protocol.job import Job, Shape
from harness.recipe.schema import Recipe
from netprobe.support.errors import InputError


def job(**parallel):
    return Job(recipe=Recipe(parallel=parallel), shape=Shape(device="cpu", nnodes=2, nproc_per_node=1))


def save(disks, *steps, save_id="a", by_clock=False):
    """A checkpoint of two nodes. They share a disk if the same folder is given twice."""
    files = [SavedFile(f"weights-{node}", 10, node) for node in range(2)]
    for step in steps:
        for disk, file in zip(disks, files, strict=True):
            folder = checkpoint_dir(disk, step)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / file.name).write_bytes(bytes(file.size_bytes))
            apart = disks[0] != disks[1]
            Manifest(step, save_id, layout_of(job()), apart, files, "paddleformers", by_clock=by_clock).write(folder)


def resume(disks, **parallel):
    return agree({rank: json.loads(json.dumps(survey(disk))) for rank, disk in enumerate(disks)}, job(**parallel))


@pytest.fixture
def shared(tmp_path):
    return [tmp_path, tmp_path]


@pytest.fixture
def apart(tmp_path):
    return [tmp_path / "0", tmp_path / "1"]


def test_a_new_run_starts_quietly(apart):
    assert (resume(apart).step, resume(apart).warnings) == (None, [])


@pytest.mark.parametrize("kind", ["shared", "apart"])
def test_the_newest_is_found_by_number_among_other_folders(kind, request):
    disks = request.getfixturevalue(kind)
    save(disks, 9, 10)
    (disks[0] / "checkpoint-99-copy").mkdir()
    assert (resume(disks).step, resume(disks).warnings) == (10, [])


@pytest.mark.parametrize("kind", ["shared", "apart"])
@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("weights-1", b"123", "weights-1 has 3 of its 10 bytes"),
        ("weights-1", None, "weights-1 is missing"),
        ("checkpoint.json", b'{"vers', "checkpoint.json cannot be read"),
        ("checkpoint.json", b"[]", "checkpoint.json cannot be read"),
        ("checkpoint.json", None, "checkpoint.json is missing"),
    ],
)
def test_a_damaged_one_is_skipped_with_the_reason(kind, file, content, reason, request):
    disks = request.getfixturevalue(kind)
    save(disks, 1, 2)
    path = disks[1] / "checkpoint-2" / file
    path.unlink() if content is None else path.write_bytes(content)
    result = resume(disks)
    assert result.step == 1
    assert len(result.warnings) == 1
    assert f"checkpoint-2 is skipped: {reason}" in result.warnings[0]


@pytest.mark.parametrize(("steps", "expected"), [((1, 2), 1), ((2,), None)])
def test_a_node_that_is_behind_by_an_interrupted_save(apart, steps, expected):
    save(apart, *steps)
    checkpoint_dir(apart[1], 2).rename(partial_dir(apart[1], 2))
    result = resume(apart)
    assert (result.step, result.warnings) == (expected, ["checkpoint-2 is skipped: its save was interrupted on node 1"])


def test_a_save_that_no_node_finished_is_mentioned(shared):
    save(shared, 1)
    partial_dir(shared[0], 2).mkdir()
    assert resume(shared).warnings == ["checkpoint-2 is skipped: its save was interrupted"]


def test_two_saves_of_one_step_are_not_mixed(apart, tmp_path):
    save(apart, 1, 2)
    save([apart[0], tmp_path / "elsewhere"], 2, save_id="b")
    assert resume(apart).step == 1


def test_a_node_with_an_empty_disk_is_refused_rather_than_starting_over(apart):
    save(apart, 1, 2)
    shutil.rmtree(apart[1])
    with pytest.raises(InputError, match="node 1 lacks its part of checkpoint-2"):
        resume(apart)


def test_nodes_that_swapped_ranks_are_refused(apart):
    save(apart, 1)
    with pytest.raises(InputError, match="old rank"):
        resume(apart[::-1])


def test_another_layout_needs_all_files_on_every_node(apart):
    save(apart, 1)
    with pytest.raises(InputError, match=r"tp was 1 and is 2.*copy all nodes' files"):
        resume(apart, tp=2)
    shutil.copytree(apart[0], apart[1], dirs_exist_ok=True)
    shutil.copytree(apart[1], apart[0], dirs_exist_ok=True)
    assert resume(apart, tp=2).step == 1


def test_a_later_format_is_refused_and_not_taken_for_damage(shared):
    save(shared, 1)
    (shared[0] / "checkpoint-1/checkpoint.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="upgrade"):
        resume(shared)


def test_pruning_counts_only_good_ones_up_to_the_step_just_saved(shared):
    save(shared, 1, 2, 3, 4, 9)
    (shared[0] / "checkpoint-3/weights-1").unlink()
    prune(shared[0], newest=4, keep=2, node=0)
    assert saved_steps(shared[0]) == [2, 3, 4, 9]


def test_a_save_by_the_clock_does_not_count_and_goes_with_the_next_save(shared):
    save(shared, 1, 2)
    save(shared, 3, 4, by_clock=True)
    prune(shared[0], newest=4, keep=2, node=0)
    assert saved_steps(shared[0]) == [1, 2, 4]
    save(shared, 5)
    prune(shared[0], newest=5, keep=2, node=0)
    assert saved_steps(shared[0]) == [2, 5]


def test_one_that_could_not_be_loaded_does_not_count(shared):
    save(shared, 1, 2, 4)
    save(shared, 3, save_id="bad")
    prune(shared[0], newest=4, keep=2, node=0, damaged_saves=["bad"])
    assert saved_steps(shared[0]) == [2, 3, 4]


def test_pruning_on_a_nodes_own_disk(apart):
    save(apart, 1, 2, 3)
    prune(apart[1], newest=3, keep=1, node=1)
    assert saved_steps(apart[1]) == [3]


def test_a_node_is_named_by_its_rank_and_owns_the_files_of_its_position(apart):
    save(apart, 1, 2)
    (checkpoint_dir(apart[1], 2) / "weights-1").unlink()
    chosen = agree({0: survey(apart[0]), 5: survey(apart[1])}, job())
    assert chosen.step == 1 and chosen.warnings[0].endswith("weights-1 is missing on node 5")
