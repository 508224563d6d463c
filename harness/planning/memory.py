"""An estimate of the memory on the fullest card, from arithmetic alone: it has not been compared with a P800."""

from dataclasses import astuple, dataclass

from harness.job import Shape, data_parallel, replicas
from harness.models.config import ModelShape
from harness.planning.layout import as_overrides, nearest, workable
from harness.recipe.schema import Recipe
from harness.training.paddleformers_engine.settings import stage_layers

GIB = 2**30
CARD_BYTES = 96 * GIB
# An allowance for the kernels' workspace, communication buffers and fragmentation.
RESERVE_BYTES = 6 * GIB
_FLOAT32 = 4
_MOST_NODES_SUGGESTED = 64


@dataclass(frozen=True)
class Estimate:
    """Bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    reserve: float = RESERVE_BYTES

    @property
    def total(self) -> float:
        return sum(astuple(self))

    @property
    def fits(self) -> bool:
        return self.total <= CARD_BYTES


def sequence_limit(recipe: Recipe, model: ModelShape) -> int:
    """An encoder has no position beyond its table."""
    assert recipe.data
    return min(recipe.data.max_length, model.positions) if model.engine == "paddlenlp" else recipe.data.max_length


def estimate(recipe: Recipe, shape: Shape, model: ModelShape) -> Estimate:
    """For sequences of full length on a card, whatever the job's device."""
    counts = stage_layers(recipe, model.layers)
    stages = [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(len(counts))]
    return max((_stage(recipe, shape, model, *stage) for stage in enumerate(stages)), key=lambda one: one.total)


def _stage(recipe: Recipe, shape: Shape, model: ModelShape, stage: int, layers: range) -> Estimate:
    assert recipe.model
    parallel, train, last = recipe.parallel, recipe.train, stage == recipe.parallel.pp - 1
    width = _FLOAT32 if recipe.model.dtype == "float32" or model.engine == "paddlenlp" else 2
    tables = 1 if model.tied and parallel.pp == 1 else (stage == 0) + last
    parameters = (sum(map(model.layer_parameters, layers)) + tables * model.vocabulary * model.hidden) / parallel.tp
    trained = parameters
    if recipe.model.lora:
        trained = recipe.model.lora.rank * sum(adapter_size(model, layer) for layer in layers) / parallel.tp
    # AdamW keeps two float32 moments and, in mixed precision, a float32 copy of each weight.
    state = 0 if train.offload_optimizer else (2 if width == _FLOAT32 else 3) * _FLOAT32

    tokens = train.micro_batch_size * sequence_limit(recipe, model)
    whole = [tokens * _activations_per_token(recipe, model, layer, width) for layer in layers]
    kept = sum(whole)
    if train.recompute:
        kept = len(layers) * tokens * model.hidden * width / (parallel.tp if parallel.sequence_parallel else 1)
    # One forward, one backward: a stage holds as many micro-batches as there are stages from it to the end.
    micro_batches = max(train.global_batch_size // (replicas(parallel, shape) * train.micro_batch_size), 1)
    activations = kept * min(parallel.pp - stage, micro_batches) + (max(whole, default=0) if train.recompute else 0)
    if last and model.engine == "paddleformers":
        activations += tokens * model.vocabulary / parallel.tp * (width + 2 * _FLOAT32)  # logits, softmax, gradient
    return Estimate(
        weights=parameters * width / (parallel.sharding if parallel.sharding_stage == 3 else 1),
        gradients=trained * _FLOAT32 / (parallel.sharding if parallel.sharding_stage >= 2 else 1),
        optimizer=trained * state / parallel.sharding,
        activations=activations,
    )


def adapter_size(model: ModelShape, layer: int) -> int:
    """Inputs plus outputs of all projections, which is LoRA's size for each unit of rank."""
    attention = 2 * model.hidden + 2 * model.head_dim * (model.heads + model.kv_heads)
    if layer in model.expert_layers:
        return attention + (model.experts + model.shared_experts) * (2 * model.hidden + 3 * model.expert_ffn)
    return attention + 2 * model.hidden + 3 * model.ffn


def _activations_per_token(recipe: Recipe, model: ModelShape, layer: int, width: int) -> float:
    assert recipe.model
    tp = recipe.parallel.tp
    norms = 6 * model.hidden / (tp if recipe.parallel.sequence_parallel else 1)
    attention = 3 * model.head_dim * (model.heads + model.kv_heads) / tp
    feed_forward = 4 * model.ffn / tp
    if layer in model.expert_layers:
        feed_forward = (model.active_experts + model.shared_experts) * (4 * model.expert_ffn + 2 * model.hidden) / tp
    scores = 0.0
    if recipe.model.attention == "eager" or model.engine == "paddlenlp":
        scores = model.heads / tp * sequence_limit(recipe, model) * (width + _FLOAT32)
    return (norms + attention + feed_forward) * width + scores


def suggest(recipe: Recipe, shape: Shape, model: ModelShape) -> str | None:
    """Overrides for the nearest job that fits: another layout, then recompute, then offload, then more nodes."""
    savings: list[dict[str, bool]] = [{}, {"recompute": True}, {"recompute": True, "offload_optimizer": True}]
    for nnodes in range(shape.nnodes, max(shape.nnodes, _MOST_NODES_SUGGESTED) + 1):
        larger = shape.model_copy(update={"nnodes": nnodes, "device": "xpu"})
        for saving in savings if model.engine == "paddleformers" else savings[:1]:
            train = recipe.train.model_copy(update=saving)
            for parallel in nearest(workable(recipe.parallel, larger, model, train), recipe.parallel):
                fitted = estimate(recipe.model_copy(update={"parallel": parallel, "train": train}), larger, model)
                if fitted.fits:
                    words = [f"cluster.nnodes={nnodes}"] * (nnodes != shape.nnodes)
                    words += [as_overrides(parallel, recipe.parallel)]
                    words += [f"train.{key}=true" for key in saving if not getattr(recipe.train, key)]
                    return f"{' '.join(words)} (dp {data_parallel(parallel, larger)}, {fitted.total / GIB:.0f} GiB)"
    return None


def memory_warnings(recipe: Recipe, shape: Shape, model: ModelShape) -> list[str]:
    """Never a refusal: the estimate may be wrong."""
    if shape.device != "xpu" or (needed := estimate(recipe, shape, model)).fits:
        return []
    better = suggest(recipe, shape, model)
    advice = f"This should fit: {better}." if better else "Lower data.max_length or train.micro_batch_size."
    return [f"By estimate, a card needs {needed.total / GIB:.0f} GiB, and a P800 has {CARD_BYTES // GIB}. {advice}"]
