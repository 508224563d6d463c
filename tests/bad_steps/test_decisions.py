"""The search for bad records, the node that is named, and the retry, without any training."""

from dataclasses import replace

import numpy as np
import pytest

from harness.agent.restart_policy import History, Reserve, after_skipping, decide
from harness.data.batches import Sequence, TrainingBatches
from harness.diagnosis.failure import Failure
from harness.diagnosis.first_cause import RankState, first_cause
from harness.protocol.job import Retry
from harness.training.bad_steps.search import find_culprits, score_without_spread
from tests.data.rig import chat, prepared_job, write_records

BATCH = [Sequence((np.zeros(3),) * 4, 12, members=tuple(range(first, first + 4))) for first in range(0, 64, 4)]
NAN = Failure("loss-not-finite", 1, 3, "m", "f", "host", step=4, nodes=[1], bad_step=5)


@pytest.mark.parametrize(
    ("fails", "culprits", "most_tries"),
    [
        (lambda members: 37 in members, [37], 12),
        (lambda members: members & {2, 61}, [2, 61], 22),
        (lambda members: members >= {4, 7}, [4, 5, 6, 7], 10),
        (lambda members: members, [], 30),
    ],
    ids=["one", "two", "only together", "any record"],
)
def test_halving_finds_the_records(fails, culprits, most_tries):
    def try_batch(sequences):
        assert len(sequences) == len(BATCH) and all(each.length == 3 * len(each.members) for each in sequences)
        yield "a micro-batch"
        return "nan" if fails({member for sequence in sequences for member in sequence.members}) else ""

    def search():
        assert (yield from find_culprits(BATCH, try_batch)) == culprits

    assert len(list(search())) <= most_tries


@pytest.mark.parametrize(
    ("bad", "by_chance", "left", "passes"),
    [((), (), [], 1), ((37,), (), [37], 5), ((), (6,), [], 5), (range(64), (), list(range(64)), 10)],
    ids=["none", "a record", "a card, once", "the model"],
)
def test_only_a_score_that_is_nan_by_itself_is_kept(bad, by_chance, left, passes):
    is_nan, batches = {}, []

    def score(sequences):
        batches.append(sequences)
        causes = {*bad, *(by_chance if len(batches) == 1 else ())}
        row_fails = {member: not causes.isdisjoint(row.members) for row in sequences for member in row.members}
        is_nan.update(row_fails)
        return [member for member in row_fails if row_fails[member]]

    score_without_spread(BATCH, score)
    assert ([member for member in range(64) if is_nan[member]], len(batches)) == (left, passes)


@pytest.mark.parametrize("packing", [False, True])
def test_the_later_steps_of_an_example_are_those_whose_batches_hold_it(tmp_path, chat_model, packing):
    write_records(tmp_path / "train.jsonl", [chat("?", str(number)) for number in range(21)])
    data = {"train": [{"path": "train.jsonl", "weight": 2}], "max_length": 80, "packing": packing}
    batches = TrainingBatches(
        prepared_job(tmp_path, chat_model, data=data, train={"global_batch_size": 4, "epochs": 3.5})
    )
    steps = range(4, batches.total_steps + 1)
    for member in range(21):
        holding = [step for step in steps if any(member in each.members for each in batches.sequences(step))]
        assert (batches.steps_with([member], 3, 100), batches.steps_with([member], 3, 2)) == (holding, holding[:2])


@pytest.mark.parametrize(
    ("named", "place"), [([3], (1, 3)), ([2, 3], (1, None)), ([1, 2], (None, None)), ([], (None, None))]
)
def test_the_cause_is_the_named_rank_and_not_the_first_to_exit(named, place):
    ranks = [RankState(rank // 2, rank, exit_code=4, failure=replace(NAN, ranks=named)) for rank in range(4)]
    cause = first_cause(ranks, [0, 1, 2, 3], None, None)
    assert (cause.node, cause.rank) == place


def test_the_first_retry_is_free_and_a_card_that_keeps_failing_uses_up_the_restarts():
    first = decide(NAN, History(started=True), 0)
    assert (first.action, first.history.used) == ("restart", 0)
    assert first.history.retry == Retry(5, 1, "node 1 (host), rank 3")
    later = replace(NAN, step=8, bad_step=9)
    assert decide(later, first.history, 0).action == "stop"
    assert decide(later, first.history, 1).history.used == 1
    assert decide(later, first.history, 0, progressed=True).action == "restart"
    assert decide(NAN, first.history, 3, progressed=True).action == "stop"


def test_the_step_is_still_doubted_after_another_failure_and_bad_data_costs_no_node():
    history = decide(NAN, History(started=True), 3).history
    assert decide(Failure("node-lost", 2, None, "m", "f"), history, 3, node_lost=True).history.retry == history.retry
    data = replace(NAN, node=None, rank=None, retry=False)
    assert decide(data, history, 3, reserve=Reserve(has_spare=True)).action == "stop"
    later, spare = replace(NAN, step=8, bad_step=9), Reserve(has_spare=True)
    assert decide(later, history, 3, reserve=spare).action == "replace"
    assert decide(later, after_skipping(history), 3, reserve=spare).action == "restart"
