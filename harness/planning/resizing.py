"""On how many nodes a job with spares, or one that may shrink, can train."""

from harness.planning.layout import describe, layout_faults
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe
from netprobe.support.errors import InputError


def node_counts(recipe: Recipe, shape: Shape) -> list[int]:
    """List the node counts that keep the layout and the global batch, largest first.

    Raise InputError if `cluster.spares` or `cluster.min_nodes` could never have an effect.
    """
    cluster, full = recipe.cluster, shape.nnodes
    if cluster.is_elastic and not recipe.max_restarts:
        key = "spares" if cluster.spares else "min_nodes"
        raise InputError(f"cluster.{key}: a change of nodes is a restart. Set recovery.max_restarts to 1 or more.")
    if cluster.min_nodes in (None, full):
        return [full]
    assert cluster.min_nodes
    if cluster.min_nodes > full:
        raise InputError(f"cluster.min_nodes: {cluster.min_nodes} is more than the {full} nodes that train. Lower it.")
    if recipe.recovery.shrink_after >= cluster.join_timeout:
        raise InputError(
            f"recovery.shrink_after: the job gives up after {cluster.join_timeout:g} s (cluster.join_timeout), before "
            "it would shrink. Make shrink_after the smaller of the two."
        )
    train = None if recipe.command else recipe.train
    faults = {
        count: layout_faults(recipe.parallel, shape.model_copy(update={"nnodes": count}), None, train)
        for count in range(full - 1, cluster.min_nodes - 1, -1)
    }
    if all(faults.values()):
        reasons = [f"  on {count}: {found[0]}" for count, found in list(faults.items())[:4]]
        first = f"cluster.min_nodes: {describe(recipe.parallel, shape)} cannot shrink from {full} nodes:"
        fix = "Only dp shrinks. Change the layout or the batch, lower cluster.min_nodes, or use cluster.spares instead."
        raise InputError("\n".join([first, *reasons, fix]))
    return [full, *(count for count, found in faults.items() if not found)]
