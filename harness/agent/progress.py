"""From the built-in trainer's events to metrics.jsonl, the timeline and the console."""

from harness.agent.console import Console
from harness.agent.context import Context
from harness.agent.workers.children import Child, Event
from netprobe.support.terminal import printable


def show_message(console: Console, event: Event) -> None:
    kind = event.get("event")
    if kind == "note":
        console.say(printable(str(event.get("message"))))
    elif kind == "warning":
        console.warn(str(event.get("message")))
    elif kind == "progress":
        console.progress(event["label"], event["done"], event.get("total") or 0, event.get("unit") or "it")


class Progress:
    """Every rank reports the same figures, so the node's first worker speaks for all."""

    def __init__(self, context: Context, first_rank: int) -> None:
        self._console, self._writer, self._first_rank = context.console, context.writer, first_rank
        self._total_steps = 0

    def __call__(self, child: Child, event: Event) -> None:
        show_message(self._console, event)
        if child.rank != self._first_rank:
            return
        kind, figures = event.get("event"), {key: value for key, value in event.items() if key != "event"}
        if kind == "begin":
            self._total_steps = event["total_steps"]
            self._writer.timeline("begin", step=event["step"])
        elif kind == "step":
            self._writer.metric(figures)
            speed = event["tokens"] / max(event["seconds"], 1e-9)
            postfix = f"loss {event['loss']:.4f}, {speed:,.0f} tokens/s"
            self._console.progress("training", event["step"], self._total_steps, "step", postfix)
        elif kind == "evaluation":
            self._writer.metric(figures)
            scores = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if isinstance(value, float))
            self._console.say(f"step {event['step']}: {scores}")
        elif kind == "checkpoint":
            self._writer.timeline("checkpoint", step=event["step"])
            self._console.say(f"saved checkpoint-{event['step']}")
