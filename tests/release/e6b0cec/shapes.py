"""What a reply must still have. It may have more."""

from dataclasses import dataclass
from types import UnionType


@dataclass
class Values:
    """A dict with any keys, and at least one."""

    shape: object


def check(value, shape, path="reply"):
    """A dict gives some of the keys or attributes, a tuple each item, and a list of one shape all items, of which there
    must be some. A type stands for its instances, and anything else for itself."""
    if isinstance(shape, dict):
        for name, inner in shape.items():
            assert name in value if isinstance(value, dict) else hasattr(value, name), f"{path} has no {name}"
            check(value[name] if isinstance(value, dict) else getattr(value, name), inner, f"{path}.{name}")
    elif isinstance(shape, Values):
        assert isinstance(value, dict), f"{path} is {value!r}"
        check(list(value.values()), [shape.shape], path)
    elif isinstance(shape, list | tuple):
        assert isinstance(value, list), f"{path} is {value!r}"
        shapes = shape if isinstance(shape, tuple) else shape * max(1, len(value))
        assert len(value) == len(shapes), f"{path} is {value!r}"
        for index, (item, inner) in enumerate(zip(value, shapes, strict=True)):
            check(item, inner, f"{path}[{index}]")
    elif isinstance(shape, type | UnionType):
        assert isinstance(value, shape) and isinstance(value, bool) == (shape is bool), f"{path} is {value!r}"
    else:
        assert value == shape and isinstance(value, bool) == isinstance(shape, bool), f"{path} is {value!r}"
