"""Lets Triton's interpreter check and convert an operation's operands once for each combination of their types.

An operation of the language sees only types and constants, as it does in the compiler. So it always makes the same
calls to the builder, which does the arithmetic. Those calls are recorded the first time, and replayed from then on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton.language as tl

_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne".split()  # noqa: SIM905
_ELEMENTWISE = {
    tl.tensor: [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")],
    tl: ["where", "maximum", "minimum", "fma", "abs", "exp", "exp2", "log"],
}
_OTHERS = {
    tl.tensor: ["__getitem__", "__neg__", "__invert__", "to"],
    tl: ["arange", "full", "load", "store", "dot", "trans"],
}


def replay_operations(interpreter: Any) -> None:
    def patch(owner: Any, name: str, operation: Callable[..., Any], *_: object) -> None:
        """Triton 3.6 gives each operation a semantic of its own, whose calls no recording would see."""
        shared = {"_semantic": interpreter.interpreter_semantic}
        setattr(owner, name, lambda *arguments, **options: operation(*arguments, **options | shared))

    interpreter._patch_attr = patch
    for names, elementwise in (_ELEMENTWISE, True), (_OTHERS, False):
        for owner in names:
            for name in names[owner]:
                setattr(owner, name, _replaying(getattr(owner, name), interpreter, elementwise))


def _replaying(operation: Callable[..., Any], interpreter: Any, elementwise: bool) -> Callable[..., Any]:
    recordings: dict[object, _Recording] = {}

    def replayed(*arguments: Any, **options: Any) -> Any:
        if "_semantic" in options:  # it is part of another operation
            return operation(*arguments, **options)
        key, handles = [*options], []
        for value in (*arguments, *options.values()):
            value = value.value if type(value) is tl.constexpr else value
            if type(value) is tl.tensor:
                key.append(value.type.name)
                handles.append(value.handle)
            else:
                key.append(repr(value))
        if recording := recordings.get(signature := tuple(key)):
            return recording.replay(handles)
        recording = _Recording(interpreter, elementwise)
        result = recording.record(operation, arguments, options)
        recordings[signature] = recording
        return result

    return replayed


class _Recording:
    """The builder's calls that depend on an operation's tensors. It stands in for the builder while they are made.

    Each value has a place in a list: first the operands, and then each constant and each call's result.
    """

    def __init__(self, interpreter: Any, elementwise: bool) -> None:
        self._semantic, self._builder = interpreter.interpreter_semantic, interpreter.interpreter_builder
        self._left_to_numpy = {"create_broadcast": 0, "create_splat": 1} if elementwise else {}  # and their operand
        self._values: list[Any] = []
        self._varying: dict[int, int] = {}  # the place, by the value's id
        self._calls: list[tuple[Callable[..., Any], list[int], int]] = []

    def record(self, operation: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        arguments = tuple(map(self._operand, arguments))
        options = {name: self._operand(value) for name, value in options.items()}
        self._semantic.builder = self
        try:
            result = operation(*arguments, **options, _semantic=self._semantic)
        finally:
            self._semantic.builder = self._builder
        self._fields, self._result = vars(result) | {"handle": None}, self._place(result.handle)
        for place in self._varying.values():
            self._values[place] = None
        return result

    def replay(self, handles: list[Any]) -> Any:
        values = handles + self._values[len(handles) :]
        for function, places, target in self._calls:
            values[target] = function(*map(values.__getitem__, places))
        result = object.__new__(tl.tensor)
        result.__dict__ = self._fields | {"handle": values[self._result]}
        return result

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)
        if name in self._left_to_numpy:
            return lambda *arguments: arguments[self._left_to_numpy[name]]
        return partial(self._call, member) if callable(member) else member

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        if any(id(value) in self._varying for value in arguments):
            self._calls.append((function, [*map(self._place, arguments)], self._vary(result)))
        return result

    def _operand(self, value: Any) -> Any:
        """A copy, since one tensor may be two of the operands."""
        if isinstance(value, tl.constexpr) and isinstance(value.value, tl.tensor):  # from a constant plus a tensor
            value = value.value
        if not isinstance(value, tl.tensor):
            return value
        self._vary(handle := value.handle.clone())
        return tl.tensor(handle, value.type)

    def _vary(self, value: Any) -> int:
        self._values.append(value)
        if value is not None:  # which is a store's result, and also a constant
            self._varying[id(value)] = len(self._values) - 1
        return len(self._values) - 1

    def _place(self, value: Any) -> int:
        if id(value) in self._varying:
            return self._varying[id(value)]
        self._values.append(value)
        return len(self._values) - 1
