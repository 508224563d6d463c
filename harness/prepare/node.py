"""The preparation of a real run."""

from typing import Any

from harness.checkpoints.origin import expects_eos
from harness.models import hub
from harness.models.base_weights import SourceModel
from harness.models.config import read_shape
from harness.models.folder import check_weights
from harness.planning.checks import check_settings
from harness.planning.installation import check_installation
from harness.prepare.data_sets import Preparation
from harness.prepare.data_warnings import data_warnings, summary_line
from harness.prepare.storage import storage_warnings
from harness.protocol.events import Caution, Note, emit
from harness.protocol.job import Job
from harness.runfolder.paths import RunFolder


def prepare(job: Job) -> dict[str, Any]:
    """Fetch the model and tokenise the data. `job.prepared` holds `adds_eos` if the nodes have agreed on it."""
    recipe = job.recipe
    assert recipe.model
    was_here = hub.local_folder(recipe.model) is not None
    folder = hub.fetch_description(recipe.model)
    model = read_shape(folder, recipe.model.config)
    if not was_here:  # The agent could not see this model's config.
        check_settings(recipe, job.shape, model, folder)
        check_installation(model.engine, job.shape.device)

    adds_eos = job.prepared.get("adds_eos", expects_eos(RunFolder(recipe.run_dir)))
    data = Preparation(recipe, model, folder, recipe.run_dir / "cache", adds_eos=adds_eos).run()
    emit(Note(summary_line(data)))
    for warning in data_warnings(recipe, data) + storage_warnings(job, model, data.total_steps):
        emit(Caution(warning))
    if not adds_eos and recipe.model.lora and len(data.stop_ids) > 1:
        emit(
            Caution(
                "This run keeps the tokens of the release that began it, which added no EOS to replies. Serve its "
                "adapter with model/generation_config.json, or train it again in a new output_dir."
            )
        )

    folder = hub.fetch_weights(recipe.model, model.engine)
    check_weights(folder, model.engine)
    if model.engine == "paddleformers":
        SourceModel(folder)  # refuses weights that are not ERNIE 4.5's
    return {
        "engine": model.engine,
        "model_dir": str(folder),
        "total_steps": data.total_steps,
        "train": str(data.train.folder),
        "eval": str(data.eval.folder) if data.eval else None,
        "labels": data.labels,
        "stop_ids": data.stop_ids,
        "adds_eos": adds_eos,
    }
