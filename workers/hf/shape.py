"""A model's dimensions and tensors are read from an empty copy of its transformers implementation."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from paceline.protocol.errors import BadInput
from paceline.workers.hf.modeling import is_multimodal, skeleton
from paceline.workers.hf.quantization import CONFIG_KEY, Shape, check_scheme
from paceline.workers.hf.vision.architectures import vlm_architecture_of

SCORE = "score.weight"  # a scalar head, named as in transformers' sequence classifiers
TORCHTITAN_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# The other kinds change their frequencies with the sequence's length.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MADE_PER_INPUT = 32  # values in a block of a vision encoder, with those of its backward pass


@dataclass(frozen=True)
class ModelShape:
    """Names are those of transformers' own modules; `stored_tensors` relates them to a checkpoint's."""

    architecture: str
    on_torchtitan: bool  # else on its transformers implementation
    hidden: int
    feed_forward: int  # 0, like the next three, where the architecture has no such thing
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    active_experts: int
    vocabulary: int
    context: int
    windows: tuple[int, ...]  # by layer; 0 is none
    embedding: str
    head: str
    tied: bool
    blocks: tuple[str, ...]
    linears: tuple[str, ...]
    buffers: frozenset[str]  # tensors that are stored, but never trained
    shapes: dict[str, Shape]  # A tied head has no entry. A layer's experts are stacked, on the first axis.
    routed_experts: tuple[
        str, ...
    ] = ()  # the modules that hold a stack of gated experts in transformers' form
    has_transposed_experts: bool = False  # Their matrices are [experts, inputs, outputs].
    has_unused_parts: bool = False  # of a multimodal model that reads text alone; nothing here lists them
    convolution: int = 0  # the width of Qwen3.5's, in its layers of linear attention
    convolved_values: int = 0  # one token's queries, keys and values in such a layer
    state_values: int = 0  # numbers that one such layer keeps of a sequence
    vision_encoder: tuple[str, ...] = ()  # its modules, in a VLM
    placeholders: tuple[int, ...] = ()  # the ids of image and video tokens
    encoder_layers: int = 0
    encoder_input_values: int = 0  # that enter one of its blocks, per placeholder

    @classmethod
    def of(cls, config: Any, *, scalar_head: bool = False) -> Self:
        """Reads a transformers config, and refuses whatever the engine would compute differently."""
        _refuse_unsupported(config)
        model, vision, architecture = skeleton(config), vlm_architecture_of(config), config.model_type
        is_text_only, config = not is_multimodal(config), config.get_text_config()
        paths = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        blocks = tuple(
            paths[block] for block in blocks_of(model.get_submodule(vision.language_model if vision else ""))
        )
        if not blocks or not isinstance(head, torch.nn.Linear):
            raise BadInput(f"a '{config.model_type}' model has no list of blocks or no linear head")
        tied = head.weight is embedding.weight
        parameters = dict(model.named_parameters(remove_duplicate=False))
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        if tied:
            del shapes[f"{paths[head]}.weight"]
        if len(parameters) - tied > len(set(parameters.values())):
            raise BadInput(
                f"a '{config.model_type}' model shares weights between layers, which is not supported"
            )
        heads = _size(config, "num_attention_heads")
        routed = [module for module in paths if getattr(module, "has_gate", False)]
        shape = cls(
            architecture=architecture,
            on_torchtitan=is_text_only and _fits_torchtitan(config),
            hidden=head.in_features,
            feed_forward=_size(config, "intermediate_size"),
            heads=heads,
            kv_heads=_size(config, "num_key_value_heads") or heads,
            head_dim=_size(config, "qk_head_dim", "head_dim") or head.in_features // max(heads, 1),
            experts=_size(config, "num_local_experts", "num_experts", "n_routed_experts"),
            active_experts=_size(config, "num_experts_per_tok", "top_k_experts"),
            vocabulary=head.out_features,
            context=_context(config),
            windows=_windows(config, len(blocks)),
            embedding=f"{paths[embedding]}.weight",
            head=f"{paths[head]}.weight",
            tied=tied,
            blocks=blocks,
            linears=tuple(name for module, name in paths.items() if _is_plain_linear(module)),
            buffers=frozenset(shapes.keys() - parameters.keys()),
            shapes=shapes,
            has_unused_parts=not (is_text_only or vision),
            routed_experts=tuple(paths[module] for module in routed),
            has_transposed_experts=any(module.is_transposed for module in routed),
            **(_linear_attention(config) if architecture.startswith("qwen3_5") else {}),
        )
        if vision:
            shape = replace(
                shape,
                vision_encoder=vision.vision_encoder,
                placeholders=tuple(vision.placeholders.values()),
                encoder_layers=len(blocks_of(model.get_submodule(vision.vision_encoder[0]))),
                encoder_input_values=vision.pieces_per_token * vision.config.vision_config.hidden_size,
            )
        return shape._with_scalar_head(paths[head]) if scalar_head else shape

    def _with_scalar_head(self, old_head: str) -> Self:
        shapes = {name: size for name, size in self.shapes.items() if not name.startswith(f"{old_head}.")}
        linears = tuple(name for name in self.linears if name != old_head)
        return replace(
            self, head=SCORE, tied=False, linears=linears, shapes=shapes | {SCORE: (1, self.hidden)}
        )

    @property
    def scalar_head(self) -> bool:
        return self.head == SCORE

    @property
    def outputs(self) -> int:
        """Counts the head's outputs per token."""
        return 1 if self.scalar_head else self.vocabulary

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self.buffers)

    @cached_property
    def active_block_parameters(self) -> int:
        """Counts the parameters that one token uses, in all blocks together."""
        prefixes = tuple(f"{block}." for block in self.blocks)
        return sum(
            math.prod(shape) * self.active_experts // self.experts
            if self.is_expert(name)
            else math.prod(shape)
            for name, shape in self.shapes.items()
            if name.startswith(prefixes)
        )

    @property
    def kv_cache_values(self) -> int:
        """Counts the numbers that the KV cache holds per token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def encoder_values(self, kept: int, in_block: int) -> int:
        """Counts the vision encoder's activations. All of its blocks keep their inputs for `kept`
        placeholders, and one block holds all that it makes for `in_block`.
        """
        return (self.encoder_layers * kept + _MADE_PER_INPUT * in_block) * self.encoder_input_values

    def is_in_vision_encoder(self, tensor: str) -> bool:
        return tensor.startswith(tuple(f"{module}." for module in self.vision_encoder))

    def is_expert(self, tensor: str) -> bool:
        return bool(self.experts) and ".experts." in tensor

    def forward_flops(self, tokens: int, attended_pairs: float, targets: int) -> int:
        """Counts the matmul FLOPs of a forward pass; `attended_pairs` are the mean over layers."""
        attention = 4 * self.heads * self.head_dim * round(self.layers * attended_pairs)
        blocks = 2 * self.active_block_parameters * tokens + attention
        return blocks + 2 * self.outputs * self.hidden * targets


def _is_plain_linear(module: torch.nn.Module) -> bool:
    return type(module) is torch.nn.Linear and module.weight is not None


def _linear_attention(config: Any) -> dict[str, Any]:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    width, convolved = config.linear_conv_kernel_dim, 2 * keys + values
    state = values * config.linear_key_head_dim + convolved * width
    return {"convolution": width, "convolved_values": convolved, "state_values": state}


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    """Finds the list that holds most of a transformers model's parameters."""
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return max(
        lists, key=lambda blocks: sum(map(torch.numel, blocks.parameters())), default=torch.nn.ModuleList()
    )


def _refuse_unsupported(config: Any) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    if config.is_encoder_decoder or not (
        is_multimodal(config) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise BadInput(f"a '{config.model_type}' model is no causal language model")
    text = config.get_text_config()
    if scheme := getattr(config, CONFIG_KEY, None) or getattr(text, CONFIG_KEY, None):
        check_scheme(scheme)
    unsupported = {
        "parts for sound": not is_multimodal(config) and text is not config,
        "attention in both directions": getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", None) is False
        or (type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)),
        "'dynamic' rope scaling": _rope(text).get("rope_type") == "dynamic",
    }
    if features := [name for name, present in unsupported.items() if present]:
        raise BadInput(f"the model uses {' and '.join(features)}, which Paceline does not support")


def _fits_torchtitan(config: Any) -> bool:
    return (
        config.model_type in TORCHTITAN_ARCHITECTURES
        and config.hidden_act == "silu"
        and _rope(config).get("rope_type") in ROPE_TYPES
        and _rope(config).get("partial_rotary_factor", 1.0) == 1.0
    )


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def _size(config: Any, *keys: str) -> int:
    """Returns the first of `keys` that the config has, and its largest value where it differs by layer."""
    if config.is_heterogeneous:
        return max(_size(layer, *keys) for layer in config.per_layer_config)
    size = next((getattr(config, key) for key in keys if getattr(config, key, None)), 0)
    return max(size) if isinstance(size, list | tuple) else size


def _context(config: Any) -> int:
    if _rope(config).get("rope_type") == "longrope":  # Past this length, earlier tokens' angles change too.
        return _rope(config)["original_max_position_embeddings"]
    return _size(config, "max_position_embeddings", "max_seq_len") or 2**20


def _windows(config: Any, layers: int) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else _size(config, "sliding_window")
    kinds = None if config.model_type == "mistral" else getattr(config, "layer_types", None)
    if not kinds:
        return (window,) * layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
