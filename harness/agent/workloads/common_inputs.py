"""Compare what the nodes have prepared: the model's revision and files, and the tokens. Node 0 calls these."""

from dataclasses import dataclass, field

from harness.protocol.job import Job
from harness.protocol.prepared import Inputs


@dataclass(frozen=True)
class NodeInputs:
    inputs: Inputs = field(default_factory=Inputs)
    eval_tokens: str = ""
    revision_is_the_runs: bool = False
    """The run has recorded this revision, or this node has already trained with it."""

    @classmethod
    def of(cls, job: Job, *, has_trained: bool) -> "NodeInputs":
        prepared = job.prepared
        return cls(prepared.inputs, prepared.eval_tokens, has_trained or prepared.revision_is_recorded)


def choose_revision(nodes: list[NodeInputs]) -> str:
    """Take the run's, so that a new node 0 follows the nodes that stayed. A new run takes node 0's."""
    return next((node for node in nodes if node.revision_is_the_runs), nodes[0]).inputs.revision


def first_difference(nodes: list[NodeInputs], ranks: list[int]) -> str:
    """Return the refusal for the first node that would train on something else than node 0, or an empty text."""
    first, same_everywhere = nodes[0], "Give all nodes the same data, tokenizer and versions of the libraries."
    for rank, node in zip(ranks, nodes, strict=True):
        if node.inputs.model != first.inputs.model:
            return (
                f"model.path: node {rank} has other files of this model than node {ranks[0]}. Give all nodes the same "
                "copy, in the hub's cache or as a folder."
            )
        if node.inputs.tokens != first.inputs.tokens:
            return f"node {rank} gets other tokens from the data than node {ranks[0]}. {same_everywhere}"
        if node.eval_tokens != first.eval_tokens:
            return f"data.eval: node {rank} has other tokens to evaluate on than node {ranks[0]}. {same_everywhere}"
    return ""
