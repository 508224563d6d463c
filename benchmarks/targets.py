"""A figure against its target, as a table's cell."""


def at_most(value: float, target: float) -> str:
    return f"at most {target:g}: {'met' if value <= target else 'MISSED'}"


def at_least(value: float, target: float) -> str:
    return f"at least {target:g}: {'met' if value >= target else 'MISSED'}"
