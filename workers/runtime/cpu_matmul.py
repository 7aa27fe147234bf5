"""On an AMD processor, MKL leaves AVX-512 unused. oneDNN then multiplies float32 matrices twice as fast."""

import warnings
from functools import cache
from typing import Any

import torch

_LEAST_SIZE = 192  # oneDNN gains only where two of a product's three sizes reach this.


@cache
def multiply_with_onednn() -> torch.library.Library | None:
    """Replaces this process's kernels where that gains. They last as long as the cached library."""
    cpu = torch.cpu.get_capabilities()
    if not (cpu.get("cpu_name", "").startswith("AMD") and cpu.get("avx512_f")):
        return None
    stock_mm, stock_addmm = (torch.library.get_kernel(name, "CPU") for name in ("aten::mm", "aten::addmm"))

    def mm(keys: Any, left: torch.Tensor, right: torch.Tensor) -> Any:
        if _suits_onednn(left, right):
            return _product(left, right, None)
        return stock_mm.call_boxed(keys, left, right)

    def addmm(keys: Any, bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **scales: float) -> Any:
        is_linear = not scales and bias.shape == right.shape[1:] and bias.dtype == right.dtype
        if is_linear and _suits_onednn(left, right):
            return _product(left, right, bias.contiguous())
        return stock_addmm.call_boxed(keys, bias, left, right, **scales)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of every replaced kernel.
        library.impl("mm", mm, "CPU", with_keyset=True)
        library.impl("addmm", addmm, "CPU", with_keyset=True)
    return library


def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _suits_onednn(left: torch.Tensor, right: torch.Tensor) -> bool:
    if not (left.ndim == right.ndim == 2 and left.shape[1] == len(right)):
        return False  # The stock kernel has the message for it.
    smallest, middle, _ = sorted([len(left), *right.shape])
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return left.dtype == right.dtype == torch.float32 and is_dense and smallest > 0 and middle >= _LEAST_SIZE
