"""Who is named for a hang when the stacks do not tell: the rank that is behind in steps and micro-batches."""

import itertools
from dataclasses import replace

import pytest

from harness.diagnosis.first_cause import RankState, first_cause
from harness.protocol.turn import read_turn
from harness.training.passes import PassCounter


def on_cards(*turns):
    """Two ranks on each of the nodes 0, 2, 4 ..., and all read a value from their card."""
    return [
        RankState(rank // 2 * 2, rank, step=7, stack=["loss.item()"], turn=turn, on_card=True)
        for rank, turn in enumerate(turns)
    ]


def blame(ranks):
    return first_cause(ranks, [], "silence", None)


def test_equal_stacks_are_told_apart_by_the_micro_batches():
    failure = blame(on_cards(40, 40, 40, 38))
    assert (failure.code, failure.node, failure.rank) == ("worker-hang", 2, 3)
    assert "it is furthest behind" in failure.message


def test_ranks_that_are_equally_far_behind_are_counted():
    failure = blame(on_cards(40, 40, 38, 38))
    assert failure.node == 2
    assert "2 ranks on node 2 are furthest behind" in failure.message


def test_a_rank_that_has_not_ended_its_step_is_behind():
    ranks = on_cards(40, 40, 40)
    ranks[1] = replace(ranks[1], step=6)
    assert blame(ranks).rank == 1


def test_no_rank_is_named_if_counts_and_stacks_are_alike():
    assert blame(on_cards(40, 40, 40, 40)).rank is None


@pytest.mark.parametrize(("on_card", "blamed"), [(True, 0), (False, 1)])
def test_where_counts_and_stacks_disagree_only_the_cpu_s_stacks_are_believed(on_card, blamed):
    behind, ahead = (replace(state, on_card=on_card) for state in on_cards(38, 40))
    assert blame([replace(behind, stack=["recv"], waiting=True), ahead]).rank == blamed


def passes_of(stage, stages, micro_batches, backward):
    """The order of fleet's `forward_backward_pipeline`, or of its `eval_batch`."""
    warm_up = min(stages - stage - 1, micro_batches)
    return "F" * warm_up + "FB" * (micro_batches - warm_up) + "B" * warm_up if backward else "F" * micro_batches


def run_until_stuck(stages, micro_batches, backward, stuck_stage, stuck_after):
    """Let each stage make every pass whose input it can get, and return the stages' turns."""
    counters, done = [PassCounter() for _ in range(stages)], [""] * stages
    for stage, counter in enumerate(counters):
        counter.begin_pipeline(stage, stages, micro_batches, backward=backward)
    for _, stage in itertools.product(range(2 * (stages + micro_batches)), range(stages)):
        kind = passes_of(stage, stages, micro_batches, backward)[len(done[stage]) :][:1]
        source = stage - 1 if kind == "F" else stage + 1
        has_input = source in (-1, stages) or done[source].count(kind) > done[stage].count(kind)
        if kind and has_input and (stage, len(done[stage])) != (stuck_stage, stuck_after):
            done[stage] += kind
            (counters[stage].count_forward if kind == "F" else counters[stage].count_backward)()
    return [counter.turn for counter in counters]


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 1), (2, 4), (4, 2), (5, 7)])
@pytest.mark.parametrize("backward", [True, False])
def test_a_pipeline_stage_is_named_wherever_in_the_schedule_it_hangs(stages, micro_batches, backward):
    for stage, after in itertools.product(range(stages), range(micro_batches * (1 + backward))):
        turns = run_until_stuck(stages, micro_batches, backward, stage, after)
        assert blame(on_cards(*turns)).rank == stage, (stage, after, turns)
    assert blame(on_cards(*run_until_stuck(stages, micro_batches, backward, None, None))).rank is None


def test_the_agent_reads_the_last_count_however_quickly_they_came(tmp_path, monkeypatch):
    heartbeat = tmp_path / "heartbeat-0"
    monkeypatch.setenv("HARNESS_HEARTBEAT_FILE", str(heartbeat))
    assert read_turn(heartbeat) is None
    counter = PassCounter()
    for _ in range(300):
        counter.count()
    assert read_turn(heartbeat) == 300
    assert not heartbeat.exists()
