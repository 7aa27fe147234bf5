"""This puts packed attention behind transformers' interface. It computes what a layer asks for, or raises."""

from typing import Any

import torch
import torch.nn.functional as F

from paceline.workers.engine.models.attention import AttentionLayout, packed_attention

# Models hand these down to every layer, and no attention function computes anything from them.
_BOOKKEEPING = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class UnsupportedAttention(NotImplementedError):
    """A layer asks for attention that packed attention does not compute."""


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    row: Any = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Maps [1, heads, L, dim] to [1, L, heads, value dim]. `row.attention` is an `AttentionLayout`."""
    if row is None:
        raise UnsupportedAttention("its layers do not pass the row's layout on to their attention")
    layout: AttentionLayout = row.attention
    unknown = [
        name
        for name, given in others.items()
        if given is not None and name not in _BOOKKEEPING and not name.startswith("output_")
    ]
    unsupported = {
        "a mask of its own": attention_mask is not None,
        "no causal order": not (getattr(module, "is_causal", True) if is_causal is None else is_causal),
        "dropout": dropout > 0,
        "a window that only its mask holds": not sliding_window and _is_sliding_layer(module),
        "other queries or keys than the row's tokens": not _fits_row(query, key, value, layout),
        "sinks that are not one to a head": s_aux is not None and s_aux.shape != query.shape[1:2],
        f"the arguments {unknown}": bool(unknown),
    }
    if found := [feature for feature, is_used in unsupported.items() if is_used]:
        raise UnsupportedAttention(f"its attention has {' and '.join(found)}")
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    # The kernels take one width, and latent attention has two. Zeros change neither scores nor values.
    width = max(query.shape[3], value.shape[3])
    q, k, v = (_widened(x.transpose(1, 2), width) for x in (query, key, value))
    out = packed_attention(q, k, v, layout, scale, sliding_window or 0, softcap or 0.0, s_aux)
    return out[..., : value.shape[3]].contiguous(), None


def _widened(x: torch.Tensor, width: int) -> torch.Tensor:
    return x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3]))


def _fits_row(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: AttentionLayout) -> bool:
    heads, kv_heads, length = query.shape[1], key.shape[1], len(layout.positions)
    return (
        query.shape[:3] == (1, heads, length)
        and key.shape == (1, kv_heads, length, query.shape[3])
        and value.shape[:3] == key.shape[:3]
        and heads % kv_heads == 0
    )


def _is_sliding_layer(module: Any) -> bool:
    """transformers builds no mask for packed attention, so a window must come as an argument."""
    kinds = getattr(getattr(module, "config", None), "layer_types", None)
    index = getattr(module, "layer_idx", None)
    return kinds is not None and index is not None and kinds[index] == "sliding_attention"
