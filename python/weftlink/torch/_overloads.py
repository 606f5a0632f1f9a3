"""The forms in which a group's methods are called.

`torch.distributed` passes lists and an options object. A program that calls the group itself may pass bare
tensors, and a root, an operation or a timeout in place of the options.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from ._work import Work

# PyTorch's classes of options have no common base.
Options: TypeAlias = Any
Method: TypeAlias = Callable[..., Work]

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def _depth(value: object) -> int:
    return 1 + (_depth(value[0]) if value else 1) if isinstance(value, list | tuple) else 0


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def method(
    event: str, options_class: type | None = None, depths: tuple[int, ...] = (), short: tuple[str, ...] = ()
) -> Callable[[Method], Method]:
    """Shows a method in PyTorch's profiler as `event`, and has it take every form.

    `depths` say in how many lists each argument before the options is. `short` names those that may replace them.
    """
    count, names = len(depths), (*short, "timeout")

    def in_full(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        assert options_class is not None
        leading = [[it] if _depth(it) < depth else it for it, depth in zip(arguments, depths, strict=False)]
        rest, options = list(arguments[count:]), keywords.pop("opts", None)
        if rest and isinstance(rest[0], options_class):
            options = rest.pop(0)
        if len(leading) < count or len(rest) > len(names) or not keywords.keys() <= set(names):
            raise TypeError(f"{event} takes {count} arguments by position, and then its options or {names}")
        options = options or options_class()
        for name, value in {**dict(zip(names, rest, strict=False)), **keywords}.items():
            if value is not None:
                setattr(options, _FIELDS[name], value)
        return (*leading, options)

    def decorate(function: Method) -> Method:
        @functools.wraps(function)
        def call(group: dist.ProcessGroup, *arguments: object, **keywords: object) -> Work:
            if options_class is not None and (keywords or not arguments or type(arguments[-1]) is not options_class):
                arguments, keywords = in_full(arguments, keywords), {}
            if not profiler._is_profiler_enabled:
                return function(group, *arguments, **keywords)
            with _RecordFunctionFast(f"weftlink:{event}", _tensors(arguments)):
                return function(group, *arguments, **keywords)

        return call

    return decorate
