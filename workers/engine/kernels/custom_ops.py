"""These helpers cut the host's cost of a Triton launch, for which a small model's GPU would wait."""

from collections.abc import Callable
from typing import Any

import torch


def operator(outputs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as an operator, which torch.compile calls without looking inside.

    `outputs` makes empty results from the same arguments. `torch.library.custom_op` would do, but it
    checks every call in Python.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = f"paceline::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, outputs)
        return getattr(torch.ops.paceline, function.__name__).default

    return register


_BUILT: dict[tuple, Any] = {}


def launch(kernel: Any, grid: tuple[int, int], tensors: tuple, length: int, **constants: Any) -> None:
    """Calls `kernel[grid](*tensors, length, **constants)` without Triton's slow look at every argument.

    The kernel takes its arguments in this order, and must not specialise on `length`.
    """
    kinds = [None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors]
    key = (id(kernel), *kinds, *constants.values())
    if known := _BUILT.get(key):
        known[0][*grid, 1](*tensors, length, *known[1])
    elif (built := kernel[grid](*tensors, length, **constants)) is not None:  # The interpreter builds none.
        _BUILT[key] = built, [constants[name] for name in kernel.arg_names[len(tensors) + 1 :]]
