"""Registering a Triton launcher as an operator, which torch.compile calls without looking inside."""

from collections.abc import Callable
from typing import Any

import torch


def operator(outputs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`outputs` makes empty results from the same arguments.

    `torch.library.custom_op` checks every call in Python, which at several calls a layer starves a GPU.
    """

    def register(launcher: Callable[..., Any]) -> Any:
        name = f"paceline::{launcher.__name__}"
        torch.library.define(name, torch.library.infer_schema(launcher, mutates_args=()))
        torch.library.impl(name, "default", launcher)
        torch.library.register_fake(name, outputs)
        return getattr(torch.ops.paceline, launcher.__name__).default

    return register
