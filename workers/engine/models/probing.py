"""A short run at start-up shows whether a transformers model gives the same results on packed rows."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import EngineSetup
from paceline.workers.engine.models.attention_adapter import UnsupportedAttention
from paceline.workers.engine.models.transformers_decoder import TransformersDecoder
from paceline.workers.engine.packing.micro_batches import micro_batch
from paceline.workers.engine.packing.rows import Packer
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.vision.architectures import VLM_ARCHITECTURES

# Tests hold these against transformers, windows included, which the probe is too short to reach.
PACKED_ARCHITECTURES = (
    *("gemma", "gemma2", "gemma3_text", "phi3", "cohere", "cohere2", "granite", "olmo2", "smollm3"),
    *("mixtral", "glm4_moe", "gpt_oss", "deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3", "mistral3"),
    *VLM_ARCHITECTURES,
)
# These settings of attention only show on sequences longer than the probe's.
_LONG_RANGE = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size", "index_topk")
_ROUNDING = {"float32": 1e-3, "bfloat16": 0.05}
# Rounding grows with depth and sends near-ties to other experts, which must not count against a sound model.
_LOOSE_ROUNDING = 0.25


@torch.no_grad()
def probe(decoder: TransformersDecoder, shape: ModelShape, setup: EngineSetup) -> str | None:
    """Turns packing on if the model allows it, and otherwise returns why not. All ranks take part."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(shape.vocabulary, (4, 6), generator=generator)
    prompt, first, second, other = ids.where(~torch.isin(ids, torch.tensor(shape.placeholders)), 0).tolist()

    def last_states(*completions: list[int]) -> torch.Tensor:
        """Returns the states that predict the last completion, where all share one row."""
        batch = Batch.of_group(prompt, [Completion(ids, [0.0] * 6, [0] * 6, False) for ids in completions])
        packer = Packer(batch, batch.tokens.loss_mask)
        micro = micro_batch(batch, packer.row(packer.plan(64, ranks=1)[0][0]), setup)
        states = decoder(micro.ids, decoder.layout_of(micro), micro.sources, lambda hidden, *_: hidden)
        return states[-6:].float()

    def differ(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
        error = ((a - b).norm() / a.norm()).nan_to_num(1.0).cpu()
        dist.all_reduce(error, dist.ReduceOp.MAX)
        return bool(error > tolerance)

    text_config = decoder.model.config.get_text_config()
    is_tested = shape.architecture in PACKED_ARCHITECTURES
    loose = _LOOSE_ROUNDING if setup.precision == "bfloat16" else _ROUNDING["float32"]

    def is_bidirectional() -> bool:
        return differ(last_states(second)[:2], last_states([second[0], *other[1:]])[:2], loose)

    # Some architectures lose their causal mask under fused attention, and some have none.
    if is_bidirectional():
        decoder.use_eager_attention()
        if is_bidirectional():
            raise BadInput(
                f"a '{shape.architecture}' model attends to later tokens, which Paceline does not support"
            )
    alone = last_states(second)
    if not decoder.model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    long_range = [key for key in _LONG_RANGE if getattr(text_config, key, None)]
    if long_range and not is_tested:
        return f"its '{long_range[0]}' cannot be checked on short sequences"
    decoder.pack(True)
    try:
        packed = last_states(first, second)
    except UnsupportedAttention as error:  # Every rank runs the same row, so all raise in the same layer.
        if isinstance(decoder, FSDPModule):
            decoder.reset_iter_state()
        decoder.pack(False)
        return str(error)
    # The second comparison is free of rounding, so it shows a leak that bfloat16 would hide from the first.
    rounding, leak = _ROUNDING[setup.precision], 1e-4
    if is_tested and setup.precision == "bfloat16":
        # Experts' products change size with the other tokens, so with experts the second one rounds too.
        rounding, leak = loose, loose if shape.experts else leak
    if differ(alone, packed, rounding) | differ(packed, last_states(other, second), leak):
        decoder.pack(False)
        return "packed sequences differ from each alone"
    return None
