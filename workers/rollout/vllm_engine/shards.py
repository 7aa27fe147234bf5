"""Which part of which checkpoint tensor each of vLLM's parameters holds.

This is worked out without vLLM's loader, which it is meant to check. A wrong guess about an unknown model
cannot pass for right: its checksums would not add up.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from paceline.protocol.messages import TensorSpec
from paceline.workers.sync.checksums import Shard, matrix_shape

_HEAD = "lm_head.weight"


class LiveModel:
    """One tensor-parallel rank's model, seen as shards of the tensors that the trainer offers."""

    def __init__(self, model: Any, offered: Sequence[TensorSpec], tied: bool) -> None:
        self._model = model
        self._rank, self._ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        rename = mapper.get_rename_mapper().map_name if mapper else str
        self._offered = {rename(tensor.name): tensor for tensor in offered}  # by vLLM's name
        self._tied = tied
        self._permutes_rotary_pairs = type(model).__name__.startswith("Llama4")
        self._places: list[tuple[str, Any, str]] = []

        # Many parameters are reachable by several paths, of which one must be the checkpoint's.
        found, strays = set[int](), dict[int, set[str]]()
        self.names: set[str] = set()  # all that must be sent
        for path, module in model.named_modules(remove_duplicate=False):
            for kind, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                names = {name for name, _, _ in self._parts(path, module, kind)}
                if any(name in self._offered for name in names):
                    self._places.append((path, module, kind))
                    self.names |= {
                        self._offered[name].name if name in self._offered else name for name in names
                    }
                    found.add(id(parameter))
                else:
                    strays.setdefault(id(parameter), names)
            for kind, _ in module.named_buffers(recurse=False):  # Most are derived, and are not sent.
                if stored := self._offered.get(f"{path}.{kind}"):
                    self._places.append((path, module, kind))
                    self.names.add(stored.name)
        self.names.update(*(names for parameter, names in strays.items() if parameter not in found))

    def shards(self) -> list[Shard]:
        """They are read anew each time, since vLLM may have replaced a parameter."""
        shards = [
            (self._offered[name].name, values, offset)
            for place in self._places
            for name, values, offset in self._parts(*place)
        ]
        if self._tied:
            shards += _vocabulary_rows(_HEAD, head_of(self._model), "weight")
        return shards

    def _parts(self, path: str, module: Any, kind: str) -> Iterator[Shard]:
        name, tensor = f"{path}.{kind}", getattr(module, kind)
        if isinstance(module, QKVParallelLinear | MergedColumnParallelLinear):
            yield from self._fused(path, module, kind)
        elif isinstance(module, VocabParallelEmbedding):
            yield from _vocabulary_rows(name, module, kind)
        elif isinstance(module, RoutedExperts) and kind.startswith(("w13_", "w2_")):
            yield from self._experts(path.removesuffix(".routed_experts"), module, kind)
        elif isinstance(module, MLAAttention) and kind in ("W_UK_T", "W_UV"):
            if kind == "W_UV":
                yield self._absorbed(path, module)
        else:
            yield self._placed(name, tensor)

    def _placed(self, name: str, tensor: torch.Tensor) -> Shard:
        """A rank holds an even share. With more ranks than shares, neighbours hold the same one."""
        if self._ranks == 1 or name not in self._offered:
            return name, tensor, (0, 0)
        sizes = zip(matrix_shape(tensor.shape), matrix_shape(self._offered[name].shape), strict=True)
        row, column = (self._rank * (whole // max(size, 1)) // self._ranks * size for size, whole in sizes)
        return name, tensor, (row, column)

    def _fused(self, path: str, module: Any, kind: str) -> Iterator[Shard]:
        parent, _, own_name = path.rpartition(".")
        parts = module._parameters[kind].split([size // module.tp_size for size in module.output_sizes])
        names = getattr(self._model, "packed_modules_mapping", {}).get(own_name, ())
        if own_name == "in_proj_qkvz" and len(names) == 2 and module.tp_size == 1:  # Qwen3.5 stores z apart.
            parts = module._parameters[kind].split([sum(module.output_sizes[:3]), module.output_sizes[3]])
        if not names and own_name == "gate_up_proj":  # Some models with experts do not declare it.
            names = ("gate_proj", "up_proj")
        if f"{path}.{kind}" not in self._offered and len(names) == len(parts):
            for name, part in zip(names, parts, strict=True):
                if name == "v_proj" and self._takes_keys_as_values(parent):
                    name = "k_proj"
                if name in ("q_proj", "k_proj") and self._permutes_rotary_pairs:
                    part = part.unflatten(0, (-1, 2, module.head_size // 2)).transpose(1, 2).flatten(0, 2)
                yield self._placed(f"{parent}.{name}.{kind}", part)
            return
        # Fused in the checkpoint too, where each part lies whole before the next.
        copies = [1] + [getattr(module, "num_kv_head_replicas", 1)] * (len(parts) - 1)
        wholes = [size // count for size, count in zip(module.output_sizes, copies, strict=True)]
        for part, count, start in zip(parts, copies, accumulate(wholes, initial=0), strict=False):
            yield f"{path}.{kind}", part, (start + module.tp_rank // count * len(part), 0)

    def _takes_keys_as_values(self, attention: str) -> bool:
        """Some layers of Gemma 4 do, and vLLM copies their one matrix into both places."""
        return f"{attention}.v_proj.weight" not in self._offered

    def _experts(self, path: str, module: Any, kind: str) -> Iterator[Shard]:
        """Every rank holds a share of every expert: [experts, outputs, inputs]."""
        stacked = module._parameters[kind]
        if f"{path}.{kind}" in self._offered:
            yield from self._stacked_experts(f"{path}.{kind}", stacked)
            return
        fused, _, suffix = kind.partition("_")
        if (name := f"{path}.{'gate_up_proj' if fused == 'w13' else 'down_proj'}") in self._offered:
            yield from self._joined_experts(name, stacked, is_input=fused == "w13")
            return
        names = [module.ckpt_down_proj_name]
        if fused == "w13":
            names = list(filter(None, (module.ckpt_gate_proj_name, module.ckpt_up_proj_name)))
        for name, experts in zip(names, stacked.chunk(len(names), 1), strict=True):
            for expert, part in enumerate(experts):
                yield self._placed(f"{path}.{expert}.{name}.{suffix}", part)

    def _joined_experts(self, name: str, stacked: torch.Tensor, *, is_input: bool) -> Iterator[Shard]:
        """Newer checkpoints stack them as transformers does, gate before up. Some transpose each matrix."""
        _, rows, columns = self._offered[name].shape
        halves = stacked.chunk(2, 1) if is_input else [stacked.mT]  # Each is [experts, width, hidden].
        hidden, width = halves[0].shape[2], halves[0].shape[1]
        has_width_in_rows = columns == hidden if is_input else rows != hidden
        for index, half in enumerate(halves):
            start = (index * self._ranks + self._rank) * width
            for expert, part in enumerate(half):
                if has_width_in_rows:
                    yield name, part, (expert * rows + start, 0)
                else:
                    yield name, part.T, (expert * rows, start)

    def _stacked_experts(self, name: str, stacked: torch.Tensor) -> Iterator[Shard]:
        """GPT-OSS's checkpoint stacks them too, as [experts, inputs, outputs]."""
        if name.endswith("w2_bias"):  # The first rank adds it. The others' zeros add nothing to its checksum.
            yield name, stacked, (self._rank * len(stacked), 0)
        elif name.endswith("w13_bias"):
            yield self._placed(name, stacked)
        else:
            _, outputs, inputs = stacked.shape
            _, all_inputs, all_outputs = self._offered[name].shape
            row, column = self._rank * inputs % all_inputs, self._rank * outputs % all_outputs
            for expert, part in enumerate(stacked):
                yield name, part.T, (expert * all_inputs + row, column)

    def _absorbed(self, path: str, module: Any) -> Shard:
        """Latent attention decodes with its own copy of a projection, which the probe never meets."""
        heads = torch.cat([module.W_UK_T, module.W_UV.mT], 1)  # [heads, key and value, latent]
        attention = path.partition(".mla_attn")[0]
        return self._placed(f"{attention}.kv_b_proj.weight", heads.flatten(0, 1))


def head_of(model: Any) -> Any:
    """Some architectures compute their logits with the embedding itself."""
    for owner in (model, getattr(model, "language_model", model)):
        if hasattr(owner, "lm_head"):
            return owner.lm_head
    return [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)][-1]


def _vocabulary_rows(name: str, module: Any, kind: str) -> Iterator[Shard]:
    """The vocabulary is padded, so a rank may hold none of it."""
    indices = module.shard_indices
    start = indices.org_vocab_start_index if indices.num_org_elements else module.org_vocab_size
    yield name, module._parameters[kind][: indices.num_org_elements], (start, 0)
