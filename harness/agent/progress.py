"""Pass the children's events on to the console, metrics.jsonl and the timeline."""

from collections.abc import Callable

from harness.agent.console import Console
from harness.agent.workers.children import Child
from harness.protocol.events import Begin, Caution, Checkpoint, Evaluation, Event, Note, Progress, StepDone
from harness.runfolder.writer import Writer
from netprobe.support.terminal import printable


def show_message(console: Console, event: Event) -> None:
    match event:
        case Note():
            console.say(printable(event.message))
        case Caution():
            console.warn(event.message)
        case Progress():
            console.progress(event.label, event.done, event.total, event.unit)


class ProgressReporter:
    """All ranks report the same figures, so only those of the node's first worker are used."""

    def __init__(self, console: Console, writer: Writer, first_rank: int, on_checkpoint: Callable[[], None]) -> None:
        """`on_checkpoint` is called for each checkpoint that more steps follow."""
        self._on_checkpoint = on_checkpoint
        self._console, self._writer, self._first_rank = console, writer, first_rank
        self._total_steps = 0

    def __call__(self, child: Child, event: Event) -> None:
        show_message(self._console, event)
        if child.rank != self._first_rank:
            return
        match event:
            case Begin():
                self._total_steps = event.total_steps
                self._writer.timeline("begin", step=event.step)
            case StepDone():
                self._writer.metric({name: v for name, v in vars(event).items() if name != "figures"} | event.figures)
                others = "".join(f"{name} {value:.3f}, " for name, value in event.figures.items())
                postfix = f"loss {event.loss:.4f}, {others}{event.tokens / max(event.seconds, 1e-9):,.0f} tokens/s"
                self._console.progress("training", event.step, self._total_steps, "step", postfix)
            case Evaluation():
                self._writer.metric({"step": event.step, **event.figures})
                scores = ", ".join(f"{name} {value:.4f}" for name, value in event.figures.items())
                self._console.say(f"step {event.step}: {scores}")
            case Checkpoint():
                self._writer.timeline("checkpoint", step=event.step)
                self._console.say(f"saved checkpoint-{event.step}")
                if event.step < self._total_steps:
                    self._on_checkpoint()
