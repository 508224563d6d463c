"""What is refused for every decoder because it is known to go wrong, and what gets a warning because it is untested."""

from harness.models.families.arguments import RECIPE_KEYS
from harness.models.families.family import Config
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe

_OWN_CHECKPOINTS = "the harness saves and resumes; see train.save_steps and train.keep_checkpoints"
_OWN_BATCHES = "the harness makes the batches; see the data section"
_HIDES_STATE = "checkpoints would miss a part of the weights or of the optimizer's state"
_NOT_WIRED = "this kind of parallelism is not supported; see the parallel section"


def _reasons(reason: str, keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), reason)


def _recipe_keys(**keys: str) -> dict[str, str]:
    return {key: f"set {ours} instead" for key, ours in keys.items()}


_LAYOUT = _recipe_keys(
    tensor_model_parallel_size="parallel.tp",
    pipeline_model_parallel_size="parallel.pp",
    sequence_parallel="parallel.sequence_parallel",
) | _reasons(
    _NOT_WIRED,
    "sep_parallel_size context_parallel_size expert_model_parallel_size virtual_pipeline_model_parallel_size",
)
RESERVED_ARGUMENTS = {
    **_LAYOUT,
    **_recipe_keys(
        **RECIPE_KEYS,
        per_device_eval_batch_size="train.micro_batch_size",
        sharding_parallel_size="parallel.sharding",
        tensorwise_offload_optimizer="train.offload_optimizer",
        recompute_granularity="train.recompute",
    ),
    **_reasons(
        _OWN_CHECKPOINTS,
        "save_strategy save_steps save_total_limit save_last_step save_hf_steps resume_from_checkpoint "
        "load_best_model_at_end enable_zero_cost_checkpoint save_checkpoint_format load_checkpoint_format",
    ),
    **_reasons(_OWN_BATCHES, "distributed_dataloader dataloader_shuffle dataloader_drop_last skip_data_intervals"),
    **_reasons(
        _HIDES_STATE,
        "optim stage1_tensor_fusion stage1_broadcast_overlap stage1_allgather_overlap stage2_overlap "
        "fuse_optimizer_states",
    ),
    **_reasons(_NOT_WIRED, "use_expert_parallel enable_auto_parallel use_dualpipev to_static"),
    **_reasons("every step is reported", "logging_strategy logging_steps"),
}
RESERVED_SETTINGS = {
    **_LAYOUT,
    **_recipe_keys(
        dtype="model.dtype",
        _attn_implementation="model.attention",
        pp_seg_method="parallel.pp_layers",
        num_empty_layers_add_in_tail="parallel.pp_layers",
        moe_group="parallel.sequence_parallel",
    ),
    **_reasons(_NOT_WIRED, "tensor_parallel_output tensor_parallel_rank"),
    **_reasons("it follows each batch; see data.max_length", "max_sequence_length"),
    **_reasons("the multi-token head is not trained", "num_nextn_predict_layers"),
    **_reasons(
        "the weights decide it",
        "tie_word_embeddings num_hidden_layers num_attention_heads num_key_value_heads head_dim",
    ),
}


def layout_problems(recipe: Recipe, shape: Shape, config: Config) -> list[str]:
    parallel, problems = recipe.parallel, []
    stage = parallel.sharding_stage if parallel.sharding > 1 else 0
    if parallel.pp > 1 and stage > 1:
        problems.append(f"parallel.sharding_stage: stage {stage} does not combine with pp; use stage 1")
    elif parallel.tp > 1 and stage == 3:
        problems.append("parallel.sharding_stage: stage 3 does not combine with tp; use stage 1 or 2")
    elif parallel.tp > 1 and stage == 2 and parallel.sequence_parallel:
        problems.append("parallel.sharding_stage: stage 2 does not combine with sequence_parallel; use stage 1")
    if parallel.pp_layers and len(parallel.pp_layers) != parallel.pp:
        problems.append(f"parallel.pp_layers: {len(parallel.pp_layers)} stages are listed, and pp is {parallel.pp}")
    if recipe.train.offload_optimizer and (dp := shape.dims(parallel).dp) > 1:
        problems.append(
            f"train.offload_optimizer: the library cannot offload under data parallelism (dp is {dp}); "
            f"set parallel.sharding: {dp * parallel.sharding}"
        )
    return problems


def setting_problems(recipe: Recipe, shape: Shape, config: Config) -> list[str]:
    assert recipe.model
    model, train = recipe.model, recipe.train
    problems = [f"train.extra.{key}: {RESERVED_ARGUMENTS[key]}" for key in train.extra if key in RESERVED_ARGUMENTS]
    problems += [f"model.config.{key}: {RESERVED_SETTINGS[key]}" for key in model.config if key in RESERVED_SETTINGS]
    if shape.device == "cpu" and model.attention == "flashmask":
        problems.append("model.attention: flashmask has no CPU kernel; use auto or eager")
    elif model.dtype == "float32" and model.attention == "flashmask":
        problems.append("model.attention: flashmask has no float32 kernel; use auto or eager")
    float32 = model.dtype == "float32" or shape.device == "cpu"
    problems += [
        f"train.extra.{key}: it needs model.dtype bfloat16 or float16 on XPU; leave it out"
        for key in ("amp_master_grad", "split_param")
        if float32 and train.extra.get(key)
    ]
    if not isinstance(model.config.get("loss_subbatch_sequence_length") or 0, int):
        problems.append("model.config.loss_subbatch_sequence_length: it must be a whole number of tokens")
    return problems


def model_problems(recipe: Recipe, shape: Shape, config: Config) -> list[str]:
    parallel, problems = recipe.parallel, []
    layers = config.get("num_hidden_layers")
    if parallel.pp_layers and layers and sum(parallel.pp_layers) != layers:
        problems.append(f"parallel.pp_layers: they add up to {sum(parallel.pp_layers)}, and the model has {layers}")
    if config.get("use_bias"):
        problems.append("model.path: paddleformers leaves out the MLP's biases of a model with use_bias")
    if config.get("quantization_config"):
        problems.append("model.path: quantised weights cannot be trained; use the bfloat16 release")
    return problems


def warnings(recipe: Recipe, shape: Shape, config: Config) -> list[str]:
    assert recipe.model
    parallel, warnings = recipe.parallel, []
    if shape.device == "xpu":
        warnings.append(
            "training has been tested on CPU only, never on a P800 (docs/design/testing.md lists what differs). Run "
            "--smoke first, then `python -m harness compare`, as in docs/getting-started/first-run.md"
        )
        halved = recipe.model.dtype != "float32"
        if halved and parallel.sharding > 1 and parallel.sharding_stage > 1 and shape.dims(parallel).dp > 1:
            warnings.append(
                f"sharding stage {parallel.sharding_stage} beside data parallelism adds up gradients in 16 bits; "
                "shard over all replicas, or use stage 1, to keep them in float32"
            )
    if parallel.sequence_parallel and parallel.tp == 1:
        warnings.append("parallel.sequence_parallel does nothing while tp is 1")
    return warnings
