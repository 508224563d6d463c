"""Judge what the nodes found when they tried the output folder."""

from collections.abc import Iterator

from netprobe.records.findings import Finding, Severity
from netprobe.records.probes import StorageTrial
from netprobe.records.settings import Settings

_CODE = "storage-unsupported"
_FIX = "Set output_dir to a disk, or to a file system such as NFS or Lustre. Copy the results to an object store later."
_FOR_SAVES = {"seek": "seek in a file", "rename": "rename a folder"}
_FOR_OWNERSHIP = {"rewrite": "rewrite a file", "create": "refuse to create a file twice"}


def storage_findings(trials: dict[int, StorageTrial], settings: Settings) -> Iterator[Finding]:
    if apart := [rank for rank, trial in trials.items() if not trial.shared]:
        needed = settings.needs_shared_storage
        message = "output_dir is not the folder that node 0 has, so each node keeps its own part of a checkpoint"
        fix = "Mount one shared volume there on all nodes; otherwise a replaced node cannot resume."
        if needed:
            fix = "Mount one shared volume there on all nodes: cluster.spares and cluster.min_nodes need it."
        yield Finding("storage-not-shared", "error" if needed else "warning", apart, message, fix)
    for rank, trial in trials.items():
        yield from _node_findings([rank], trial, "error" if settings.saves_checkpoints else "warning")


def _node_findings(here: list[int], trial: StorageTrial, for_saves: Severity) -> Iterator[Finding]:
    if trial.not_tried:
        message = f"locks, seeking and renaming were not tried in output_dir: {trial.not_tried}"
        yield Finding("not-checked", "info", here, message, "Check the folder's mount, owner and free space.")
    for name, error in trial.faults.items():
        if name in _FOR_SAVES:
            message = f"output_dir cannot {_FOR_SAVES[name]} ({error}), which saving a checkpoint needs"
            yield Finding(_CODE, for_saves, here, message, _FIX)
        else:
            message = f"output_dir cannot {_FOR_OWNERSHIP.get(name, name)} ({error}), so two jobs could both use it"
            yield Finding(_CODE, "error", here, message, _FIX)
    if not trial.sees_changes:
        message = "output_dir shows neither node 0's locks nor its changes to a file, so two jobs could both use it"
        yield Finding(_CODE, "error", here, message, "Mount it with locks, or with a cache of a second at most.")
    elif not trial.locks:
        message = "output_dir has no locks that hold across nodes; a file that is rewritten keeps other jobs out"
        yield Finding(_CODE, "info", here, message, "Nothing. With locks, only one node would download and tokenise.")
