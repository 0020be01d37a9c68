"""In requests and in config files alike, null means unset."""

from typing import Any


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
