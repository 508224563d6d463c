"""`hang_timeout: auto`: the limit that a worker's events lead to. The times are the test's own."""

import random

import pytest

from harness.agent.health.hang_limit import HangLimit
from harness.protocol.events import Alive, Begin, Phase, StepDone

STEP = StepDone(1, 0.0, 0.0, None, 0, 0.0)
BKCL_TIMEOUT_S = 600


class Worker:
    def __init__(self, timeout_s=1800, learns=True):
        self.limit, self.now = HangLimit(timeout_s, learns), 0.0
        self.send(Phase("load"))

    def send(self, event, after_s=0.0):
        self.now += after_s
        self.limit.note(event, self.now)
        return self

    def train(self, *seconds):
        """After a long load, and two long first steps."""
        self.send(Begin(0, 10**6), 900).send(Phase("train"))
        return self.steps(700, 300, *seconds)

    def steps(self, *seconds):
        for each in seconds:
            self.send(STEP, each)
        return self

    def spend(self, phase, *pauses_s):
        self.send(Phase(phase))
        for each in pauses_s:
            self.send(Alive(), each)
        return self.send(Phase("train"))

    def limit_in(self, phase):
        return self.send(Phase(phase)).limit.seconds


@pytest.mark.parametrize(
    ("steps", "limit_s"),
    [
        ([], 1800),
        ([0.1], 60),
        ([2], 420),
        ([2] * 10, 60),
        ([10] * 200, 110),
        ([1] * 100 + [20] + [1] * 899, 204),
        ([60] * 200, 540),
        ([170] * 200, 540),
        ([1000] * 5, 3000),
    ],
)
def test_the_limit_follows_the_longest_step_after_the_first_two(steps, limit_s):
    assert Worker().train(*steps).limit.seconds == limit_s


@pytest.mark.parametrize(
    ("phase", "limit_s"), [("load", 1800), ("reference", 1800), ("evaluate", 540), ("save", 7200), ("export", 7200)]
)
def test_short_steps_do_not_shorten_a_phase_that_was_never_seen(phase, limit_s):
    assert Worker().train(*[0.1] * 50).limit_in(phase) == limit_s


def test_steps_evaluations_and_saves_are_learnt_apart():
    worker = Worker().train()
    for _ in range(20):
        worker.steps(0.1, 0.1).spend("save", 1, 25, 2).spend("evaluate", *[5] * 1000)
    assert [worker.limit_in(phase) for phase in ("train", "evaluate", "save")] == [60, 100, 4 * 500]


def test_a_quick_evaluation_does_not_get_less_than_a_step():
    assert Worker().train(1000).spend("evaluate", 0.1).limit_in("evaluate") == 3000


def test_a_step_that_a_fault_made_long_is_not_learnt():
    worker = Worker().train(*[0.1] * 50)
    worker.limit.skip_current()
    assert worker.steps(900, 0.1).limit.seconds == 60
    assert worker.steps(900).limit.seconds == 2700


def test_a_number_is_kept():
    worker = Worker(15, learns=False).train(*[100] * 50).spend("save", 100).spend("evaluate", 100)
    assert [worker.limit_in(phase) for phase in ("train", "evaluate", "save", "export")] == [15, 15, 60, 60]


UNEQUAL_STEPS = {
    "anything up to a minute": lambda chance, step: 0.01 * 5900 ** chance.random(),
    "rare steps, 500 times as long": lambda chance, step: 50 if chance.random() < 0.01 else 0.1,
    "rare steps of two minutes, 10 times as long": lambda chance, step: 120 if chance.random() < 0.01 else 12,
    "a long tail": lambda chance, step: chance.lognormvariate(1.5, 0.8),
    "data sorted by length": lambda chance, step: 0.1 * 1.02**step * chance.uniform(0.7, 1.4),
}


@pytest.mark.parametrize("kind", UNEQUAL_STEPS)
def test_unequal_steps_never_outlast_the_limit(kind):
    for seed in range(20):
        chance, worker = random.Random(seed), Worker().train()
        for step in range(500):
            seconds = UNEQUAL_STEPS[kind](chance, step)
            assert seconds < worker.limit.seconds, (seed, step)
            worker.steps(seconds)


def test_with_steps_of_under_three_minutes_the_limit_comes_before_bkcl_s():
    for seed in range(50):
        chance, worker = random.Random(seed), Worker().train()
        longest_s = 180 ** chance.random()
        for _ in range(100):
            worker.steps(chance.uniform(0, longest_s))
            assert 60 <= worker.limit.seconds < BKCL_TIMEOUT_S, seed
