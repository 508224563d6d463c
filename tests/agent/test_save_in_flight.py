"""When a failed attempt waits for its background save. tests/checkpoints/test_saving.py has a real job."""

import pytest

from harness.agent.stopping import SaveState, is_worth_waiting

SAVING = SaveState(step=8)


@pytest.mark.parametrize(
    ("other", "waits"),
    [
        (SAVING, True),
        (SaveState(), True),
        (SaveState(gone_wrote=8), True),
        (SaveState(gone_wrote=4), False),
        (SaveState(step=8, gone_wrote=0), False),
        (SaveState(step=8, out_of_time=True), False),
    ],
)
def test_only_a_save_that_can_finish_is_waited_for(other, waits):
    assert is_worth_waiting([SAVING, other]) == waits


def test_without_a_save_nothing_is_waited_for():
    assert not is_worth_waiting([SaveState(), SaveState(gone_wrote=4)])
