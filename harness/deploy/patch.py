"""`kubernetes.pod_patch`: merging as `kubectl patch` does, for the lists that a pod has."""

from typing import Any

_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_GROWING = ("add", "envFrom", "tolerations")
"""kubectl would replace these, and so drop what the job needs, such as IPC_LOCK."""


def merge(base: Any, patch: Any, name: str = "") -> Any:
    """Mappings merge, and null removes a key. Any list that is not named above is replaced."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if not isinstance(base, list) or not isinstance(patch, list):
        return patch
    if name in _GROWING:
        return base + [item for item in patch if item not in base]
    if (key := _MERGE_KEYS.get(name)) and all(isinstance(item, dict) for item in patch):
        items = {str(item.get(key)): item for item in base}
        for item in patch:
            # A variable has one source, and so has a volume.
            old = None if name in ("env", "volumes") else items.get(str(item.get(key)))
            items[str(item.get(key))] = merge(old, item)
        return list(items.values())
    return patch
