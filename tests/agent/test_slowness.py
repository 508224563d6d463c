"""`node-slow`, from the timing of a layer to the warning. The card and its clock are simulated."""

import random
import time

import pytest

from harness.agent.health.slowness import SLOW, Slowness, SlownessWatch
from harness.training.pace.stopwatch import LayerTimes, Stopwatch, cpu_clock, slowness


class Card:
    """Runs its queue in order, while the host goes on."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.drains = 0

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def block(self, seconds):
        self.queue(seconds)
        self.now = self.busy_until

    def drain(self):
        self.now, self.drains = max(self.now, self.busy_until), self.drains + 1


@pytest.mark.parametrize("kernel", ["queue", "block"])
@pytest.mark.parametrize("collective", ["queue", "block"])
def test_only_a_layer_s_own_work_is_timed_whether_calls_queue_or_block(kernel, collective):
    card = Card()
    watch = Stopwatch(card.drain, lambda: card.now)
    all_reduce = watch.leaving_out(getattr(card, collective))

    def layer():
        getattr(card, kernel)(2)
        all_reduce(100)
        getattr(card, kernel)(3)
        return "output"

    card.queue(50)  # an earlier transfer, which waits for a slow peer
    assert watch.time(64, layer) == "output"
    assert sum(watch.times.seconds) == 5
    drains = card.drains
    layer()
    assert card.drains == drains


def test_a_card_times_only_its_share_of_the_calls():
    watch = Stopwatch(Card().drain)
    watch.share = 1 / 64
    assert sum(watch.is_due() for _ in range(640)) == 10


def test_waiting_for_a_core_counts_a_fifth_and_in_full_where_it_is_not_known(tmp_path, monkeypatch):
    schedstat, now = tmp_path / "schedstat", [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    schedstat.write_text("0 0 1\n")
    clocks = [cpu_clock(str(schedstat)), cpu_clock(str(tmp_path / "absent"))]
    now[0] = 10.0
    schedstat.write_text("2000000000 8000000000 9\n")
    assert [clock() for clock in clocks] == pytest.approx([3.6, 10])


def times(lengths, cost, factor=1.0):
    result = LayerTimes()
    for tokens in lengths:
        result.add(tokens, cost(tokens) * factor)
    return result


@pytest.mark.parametrize("power", [0, 1, 2])
def test_a_rank_that_always_gets_the_longest_batches_is_not_slow(power):
    for seed in range(50):
        chance = random.Random(seed)
        steps = [sorted(round(chance.lognormvariate(6, 1)) + 1 for _ in range(4)) for _ in range(3)]
        nodes = [times(lengths, lambda tokens: tokens**power) for lengths in zip(*steps, strict=True)]
        assert all(slowness(own, [node for node in nodes if node is not own]) < SLOW for own in nodes), seed


def test_a_stage_with_more_layers_is_not_slow_but_a_slow_one_with_fewer_is():
    long_stage, short_stage = times([512] * 50, float), times([512] * 10, float, factor=2)
    assert slowness(long_stage, [times([512] * 10, float)]) == 1
    assert slowness(short_stage, [long_stage]) == 2


def test_one_fast_or_slow_node_does_not_change_the_verdict_on_the_others():
    assert slowness(times([64], float), [times([64], float, factor) for factor in (0.3, 1, 1, 9)]) == 1
    assert slowness(times([64], float), [LayerTimes()]) is None


@pytest.mark.parametrize(
    ("factors", "news"),
    [
        ([1.2] * 20, {}),
        ([1, 50, 1, 1, 1, 1], {}),
        ([2, 2, 2, 2, 1, 1] * 4, {}),
        ([1] + [2] * 20, {5: "slow"}),
        ([2, 2, 1, 2, 2, 2], {5: "slow"}),
        ([2] * 5 + [1] * 6 + [2] * 5, {4: "slow", 10: "well", 15: "slow"}),
    ],
)
def test_a_node_is_named_once_when_a_rank_stays_slow(factors, news):
    watch, heard = SlownessWatch("host"), {}
    for index, factor in enumerate(factors):
        for said in filter(None, [watch.note(8, 1.0), watch.note(9, factor)]):
            heard[index] = said
    meanings = {"slow": Slowness("host", 9, 2), "well": Slowness("host")}
    assert heard == {index: meanings[word] for index, word in news.items()}
