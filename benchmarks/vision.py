"""Training steps with images: packed rows beside padded transformers.

Both sides train the tower, and use flash-linear-attention's delta rule, Paceline's short convolution and
gated norm, Liger's layers and fused AdamW. Its rate is 0, so that every step of either side has the same
gradient.
"""

import gc
import sys
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks.head import trl_logprobs
from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.trainer import LOSS, engine_on, kernel_milliseconds
from benchmarks.vision_workloads import CONFIG, WORKLOADS, prepared
from benchmarks.workloads import DEVICE, EOS
from protocol.job import OptimizerSpec
from protocol.messages import Rendezvous
from protocol.visuals import Visual
from services.controller.memory.division import LINEAR_ATTENTION_BUDGET
from workers.engine.optimizer import Optimizer
from workers.rendezvous import join_process_group, open_store
from workers.vision.families import Qwen, normalised

ON_GPU = DEVICE == "cuda"
REPEATS = 3 if ON_GPU else 1
OUR_SETTINGS = {"compile": False, "checkpointing": "none", "token_budget": LINEAR_ATTENTION_BUDGET}
if not ON_GPU:
    OUR_SETTINGS |= {"device": "cpu", "precision": "float32", "kernels": "torch"}
PEER_BUDGETS = (8192, 16_384, 24_576, 32_768) if ON_GPU else (256,)  # of a micro-batch, with its padding
KERNELS = {
    "the tower's attention": "flash|fmha|sdpa",
    "convolutions": "conv(?!ert)|fprop|wgrad|dgrad",
    "matrix products": "nvjet|gemm|cublas",
    "the delta rule": "^chunk_|l2norm|wy_repr|recompute_w_u",
    "full attention": "^(forward|query_gradient|key_gradient)_kernel",
    "the head's softmax": "_statistics_kernel",
    "norms and activations": "rms_norm|gated_norm|swiglu",
    "indexing": "[iI]ndex|gather|scatter",
    "copies, casts and the rest": "",
}


class Sample(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor  # in the loss, of its last tokens
    image: Visual


def micro_batches(batch, budget):
    """Samples of like length go together, which leaves the least padding."""
    weights = (-batch.tokens.advantage * batch.tokens.loss_weight).split(batch.completion_lengths.tolist())
    prompts, visuals = batch.prompt_ids.split(batch.prompt_lengths.tolist()), batch.visuals_by_group()
    samples = [
        Sample(torch.cat([prompts[group], torch.tensor(ids)]), own, *visuals[group])
        for group, ids, own in zip(batch.group_of_samples(), batch.completion_ids(), weights, strict=True)
    ]
    samples.sort(key=lambda sample: -len(sample.ids))
    while samples:
        count = budget // len(samples[0].ids)
        yield samples[:count]
        samples = samples[count:]


def padded(model, samples):
    """Padding on the right needs no mask, so attention keeps its fastest kernel."""
    ids = pad_sequence([sample.ids for sample in samples], batch_first=True, padding_value=EOS)
    images, kinds = [sample.image for sample in samples], (ids == CONFIG.image_token_id).int()
    grids = torch.tensor([Qwen(CONFIG).patch_grid(image) for image in images])
    inputs = {
        "input_ids": ids,
        "position_ids": model.model.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=grids)[0],
        "pixel_values": normalised(images, model.lm_head.weight),
        "image_grid_thw": grids,
    }
    trained = torch.cat(
        [
            row * ids.shape[1] + torch.arange(len(sample.ids) - len(sample.weights), len(sample.ids))
            for row, sample in enumerate(samples)
        ]
    )
    reading = trained - 1, ids.flatten()[trained], torch.cat([sample.weights for sample in samples])
    return {name: value.to(DEVICE) for name, value in inputs.items()}, *(x.to(DEVICE) for x in reading)


def plain_logprobs(hidden, weight, targets):
    return -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")


def peers(folder):
    """transformers with TRL's head, which reads only the trained tokens, and without checkpointing.

    All its state is bfloat16, and its ids, positions and pixels are on the GPU before the clock starts.
    """
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.bfloat16 if ON_GPU else torch.float32
    )
    model.to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    logprobs = trl_logprobs if ON_GPU else plain_logprobs
    if ON_GPU:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5

        from workers.engine.convolution_kernels import convolved
        from workers.engine.gated_norm_kernels import gated_norm

        apply_liger_kernel_to_qwen3_5(model=model, fused_linear_cross_entropy=False)
        modeling_qwen3_5.causal_conv1d_fn = lambda x, weight, *_, **__: convolved(x.mT, weight).mT
        for module in model.modules():
            if isinstance(module, modeling_qwen3_5.Qwen3_5RMSNormGated):
                module.forward = partial(gated_norm, module)

    def prepare(batch, budget):
        parts = [padded(model, samples) for samples in micro_batches(batch, budget)]

        def work():
            model.zero_grad()
            for inputs, sources, targets, weights in parts:
                hidden = model.model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
                (logprobs(hidden[sources], model.lm_head.weight, targets) @ weights).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return norm.item()

        return work

    return prepare


def paceline(folder):
    """Its time includes packing, and moving the pixels to the GPU."""
    engine = engine_on(folder, **OUR_SETTINGS)
    optimizer = Optimizer(engine.parameters, OptimizerSpec())

    def prepare(batch):
        def work():
            engine.backward(batch, LOSS)
            return optimizer.step(lr=0.0)

        return work

    return prepare


def cost_and_norm(name, work):
    """Each result is shown at once, so that a run which is cut short still tells something."""
    cost, norm = measure(work, REPEATS), work()
    print(f"{name}: {cost.seconds:.3f} s, {cost.peak_gib:.1f} GiB, norm {norm:.6g}", file=sys.stderr)
    return cost, norm


def best_of_peers(prepare, workload):
    results = []
    for budget in PEER_BUDGETS:
        name = f"transformers, {workload.name}, {budget:,} tokens"
        try:
            results.append(cost_and_norm(name, prepare(workload.batch(), budget)))
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory", file=sys.stderr)
    return min(results)


def require_the_delta_rule():
    """Without the package, both sides would quietly run plain PyTorch."""
    if not find_spec("fla"):
        raise SystemExit("install flash-linear-attention first: it comes with the vllm extra")
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    if IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        raise SystemExit("on this GPU, flash-linear-attention's backward pass needs Triton 3.7.1 or later")


def main():
    if ON_GPU:
        require_the_delta_rule()
    print_setting("transformers", *(("triton", "trl", "liger-kernel", "fla-core") if ON_GPU else ()))
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device=DEVICE, rank=0, ranks=1, timeout=600))
    folder = prepared()
    with patch.dict(vars(modeling_qwen3_5)):  # Liger's rotation must not stay behind for the engine.
        prepare = peers(folder)
        theirs = [best_of_peers(prepare, workload) for workload in WORKLOADS]
    del prepare
    gc.collect()
    prepare = paceline(folder)
    works = {workload.name: prepare(workload.batch()) for workload in WORKLOADS}
    ours = [cost_and_norm(f"Paceline, {name}", work) for name, work in works.items()]
    rows = [
        [
            name,
            *(f"{cost.seconds:.3f} s, {cost.peak_gib:.1f} GiB" for cost in (our, their)),
            f"{their.seconds / our.seconds:.2f}",
            f"{our_norm:.6g}, {their_norm:.6g}",
        ]
        for name, (our, our_norm), (their, their_norm) in zip(works, ours, theirs, strict=True)
    ]
    print_table(["Workload", "Paceline", "Padded transformers", "Ratio", "Gradient norms"], rows)
    if ON_GPU:  # last: a profiler slows all that follows it
        profiles = [kernel_milliseconds(work, KERNELS) for work in works.values()]
        rows = [[kind, *(f"{profile[kind]:.0f}" for profile in profiles)] for kind in KERNELS]
        print_table(["Paceline's kernels, ms", *works], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
