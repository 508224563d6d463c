"""Count this rank's passes through the model, so that the agent can tell which rank is behind in a hang."""

from harness.protocol.events import Alive, emit
from harness.protocol.turn import TurnWriter


class PassCounter:
    """Turns the counts into a turn, which can be compared between any two ranks.

    Pipeline stages have different counts by design. But fleet's schedule (one forward, one backward) gives each pass
    a place in one order for all stages, in which a pass comes after those whose results it needs. A stage's turn is
    the place of its next pass. The stage with the lowest turn needs nothing from the others, so it should be working.
    """

    def __init__(self) -> None:
        self._writer = TurnWriter()
        self._end = 0
        self._forward: list[int] = []
        self._backward: list[int] = []
        """The places of the passes that are still to come in this batch, last first."""
        self._writer.write(0)

    @property
    def turn(self) -> int:
        return min(self._forward[-1:] + self._backward[-1:], default=self._end)

    def count(self) -> None:
        """Count a pass of a model that is no pipeline. All ranks make the same passes."""
        self._end += 1
        self._publish()

    def begin_pipeline(self, stage: int, stages: int, micro_batches: int, *, backward: bool) -> None:
        """All ranks call this before each batch."""
        start = self._end + 1
        places = range(start + 2 * (micro_batches - 1), start - 1, -2)
        self._forward = [place + stage for place in places]
        self._backward = [place + 2 * stages - 1 - stage for place in places if backward]
        self._end = start + 2 * (stages + micro_batches)
        self._publish()

    def count_forward(self) -> None:
        del self._forward[-1:]
        self._publish()

    def count_backward(self) -> None:
        del self._backward[-1:]
        self._publish()

    def _publish(self) -> None:
        self._writer.write(self.turn)
        emit(Alive())
