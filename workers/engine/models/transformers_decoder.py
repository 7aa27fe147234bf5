"""Any causal language model runs on its transformers implementation, with Paceline's attention and head."""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AttentionInterface

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import EngineSetup
from paceline.workers.engine.head.softmax import Softmax
from paceline.workers.engine.models.attention import AttentionLayout
from paceline.workers.engine.models.attention_adapter import attention_forward
from paceline.workers.engine.models.decoder import Decoder, ReadoutFn, Result, empty_scalar_head
from paceline.workers.engine.models.delta_net import Kernels, Recurrence, packed_delta_net
from paceline.workers.engine.packing.micro_batches import MicroBatch
from paceline.workers.hf.modeling import from_config, is_language_model_only
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.vision.inputs import MultimodalInputs

_PACKED = "paceline_packed"
# The head is replaced by these logits. What the model then returns shows its logit scale and its cap.
_PROBE_LOGITS = (2.0**-12, 2.0**30, -7.0, 3.0, 19.0)


class RowMetadata(NamedTuple):
    attention: AttentionLayout
    recurrence: Recurrence | None = None
    multimodal_inputs: MultimodalInputs | None = None


class TransformersDecoder(Decoder):
    def __init__(self, config: Any, shape: ModelShape, setup: EngineSetup) -> None:
        super().__init__()
        self.model = _without_weights(config)
        self._text_config = self.model.config.get_text_config()
        self._shape, self._captured = shape, list[torch.Tensor]()
        self._probe_logits = self._returned_logits = torch.tensor([[_PROBE_LOGITS]], device=setup.device)
        # PyTorch's fused attention drops a cap on scores silently.
        has_cap = getattr(self._text_config, "attn_logit_softcapping", None)
        self._own_attention = "eager" if has_cap else self._text_config._attn_implementation
        self.pack(False)
        if setup.kernels == "triton" and setup.device == "cuda":
            _apply_liger(
                self.model.get_decoder() if is_language_model_only(config) else self.model, shape, setup
            )
        for block in self.blocks():
            if shape.convolution and (layer := getattr(block, "linear_attn", None)):
                layer.forward = partial(_delta_net, layer, Kernels.of(setup))
        head = self.model.get_output_embeddings()
        head.forward = self._capture
        if shape.scalar_head:
            self.model.score, head.bias = empty_scalar_head(shape), None
        if shape.tied or shape.scalar_head:
            del head.weight
            # Some architectures read its dtype.
            head.weight = torch.empty(0, dtype=getattr(torch, setup.precision))

    def pack(self, packs: bool) -> None:
        """Without packing, the model uses its own attention, and a row must hold one sequence."""
        self.packs = packs
        self._text_config._attn_implementation = _PACKED if packs else self._own_attention

    def use_eager_attention(self) -> None:
        """Turns packing off too. Eager attention is transformers' reference, and slower than fused."""
        self._own_attention = "eager"
        self.pack(False)

    def blocks(self) -> list[torch.nn.Module]:
        return [self.model.get_submodule(name) for name in self._shape.blocks]

    def hugging_face_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def layout_of(self, micro: MicroBatch) -> RowMetadata:
        if not (width := self._shape.convolution):
            return RowMetadata(micro.layout)
        return RowMetadata(micro.layout, Recurrence.of(micro.row.segments, width, micro.ids.device))

    def forward(
        self, inputs: torch.Tensor, layout: RowMetadata, sources: torch.Tensor, readout: ReadoutFn[Result]
    ) -> Result:
        packing = {"position_ids": layout.attention.positions[None], "row": layout} if self.packs else {}
        self._returned_logits = self.model(input_ids=inputs[None], use_cache=False, **packing).logits
        return self._read(self._captured.pop(), sources, readout)

    def _read(self, hidden: torch.Tensor, sources: torch.Tensor, readout: ReadoutFn[Result]) -> Result:
        head = self.model.score if self._shape.scalar_head else self.model.get_output_embeddings()
        weight = (self.model.get_input_embeddings() if self._shape.tied else head).weight
        return readout(hidden[0].index_select(0, sources).to(weight.dtype), weight, head.bias)

    def logit_transform(self) -> tuple[float, float | None]:
        """Returns the scale and the cap that the last forward pass put on the head's output."""
        small, huge, *_ = seen = self._returned_logits.flatten().tolist()
        scale = small / _PROBE_LOGITS[0]
        cap = None if huge > scale * _PROBE_LOGITS[1] / 2 else huge
        expected, _ = Softmax(1.0, scale, cap).transform(torch.tensor(_PROBE_LOGITS))
        if not torch.allclose(torch.tensor(seen), expected, rtol=1e-4):
            raise BadInput(
                f"a '{self._shape.architecture}' model changes its logits by more than a scale and a cap"
            )
        return scale, cap

    def _capture(self, hidden: torch.Tensor) -> torch.Tensor:
        self._captured.append(hidden)
        return self._probe_logits.clone()


def _without_weights(config: Any) -> Any:
    """Parameters go to the meta device. Buffers, such as rotary frequencies, get their real values."""

    def to_meta(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with register_module_parameter_registration_hook(to_meta):
        return from_config(config, dtype=torch.float32)


def _apply_liger(model: Any, shape: ModelShape, setup: EngineSetup) -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    unwanted = ["cross_entropy", "fused_linear_cross_entropy"]
    config = model.config.get_text_config()
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    is_partial = (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1) != 1
    # Its rotation turns whole heads, in place: selective checkpointing would rotate them again.
    if is_partial or shape.vision_encoder or setup.checkpointing == "selective":
        unwanted.append("rope")
    # It assumes an architecture's usual activation. Its experts tune for minutes, and sum in any order.
    if activation not in ("silu", "swish") or shape.experts:
        unwanted.append("swiglu")
    if activation != "gelu_pytorch_tanh":
        unwanted.append("geglu")
    namespace = vars(sys.modules[type(model).__module__])
    classes = {name: value for name, value in namespace.items() if isinstance(value, type)}
    _apply_liger_kernel_to_instance(model, **dict.fromkeys(unwanted, False))
    namespace.update(classes)  # It swaps them too, for every later model of this process.


def _delta_net(
    layer: Any, kernels: Kernels, hidden_states: torch.Tensor, row: RowMetadata | None = None, **inputs: Any
) -> torch.Tensor:
    if row is None or row.recurrence is None:
        return type(layer).forward(layer, hidden_states, **inputs)
    return packed_delta_net(layer, hidden_states, row.recurrence, kernels)


AttentionInterface.register(_PACKED, attention_forward)
