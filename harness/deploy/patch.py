"""Apply `kubernetes.pod_patch` to a pod template, in much the same way as `kubectl patch`."""

from typing import Any

_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_APPENDED_LISTS = ("add", "envFrom", "tolerations")
"""Lists that a patch appends to. kubectl would replace them, and so drop what the job needs, such as IPC_LOCK."""


def merge(base: Any, patch: Any, name: str = "") -> Any:
    """Return `base` with `patch` applied. `name` is the key under which both are found.

    Mappings are merged, and null removes a key. Lists in `_MERGE_KEYS` are merged item by item, lists in
    `_APPENDED_LISTS` are appended to, and all other lists are replaced.
    """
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
    if name in _APPENDED_LISTS:
        return base + [item for item in patch if item not in base]
    if (key := _MERGE_KEYS.get(name)) and all(isinstance(item, dict) for item in patch):
        items = {str(item.get(key)): item for item in base}
        for item in patch:
            # Replace a variable or volume as a whole, because it can have only one source.
            old = None if name in ("env", "volumes") else items.get(str(item.get(key)))
            items[str(item.get(key))] = merge(old, item)
        return list(items.values())
    return patch
