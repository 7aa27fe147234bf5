"""Training steps with images: packed rows beside padded transformers.

Both sides train the encoder, and use flash-linear-attention's delta rule, Paceline's kernels before and after
it, Liger's layers and fused AdamW. Its rate is 0, so that every step of either side has the same gradient.
"""

import gc
import os
import sys
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks.engine.head import trl_logprobs
from benchmarks.engine.trainer import LOSS, engine_on, kernel_milliseconds
from benchmarks.engine.vision_workloads import CONFIG, WORKLOADS, prepared
from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.workloads import DEVICE, EOS
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import Rendezvous
from paceline.protocol.visuals import Visual
from paceline.services.plan.memory.budget import LINEAR_ATTENTION_BUDGET
from paceline.workers.engine.models.delta_net import Kernels, layer_output, rule_inputs
from paceline.workers.engine.state.optimizer import Optimizer
from paceline.workers.hf.vision.architectures import Qwen, normalised
from paceline.workers.runtime.rendezvous import join_process_group, open_store

ON_GPU = DEVICE == "cuda"
REPEATS = 3 if ON_GPU else 1
OUR_SETTINGS = {"compile": False, "checkpointing": "none"}
if not ON_GPU:
    OUR_SETTINGS |= {"device": "cpu", "precision": "float32", "kernels": "torch"}
BUDGETS = (16_384, 20_480, 24_576, 32_768, 40_960) if ON_GPU else (256,)  # of a micro-batch, padded
KERNELS = {
    "the encoder's attention": "flash|fmha|sdpa",
    "convolutions": "conv(?!ert)|fprop|wgrad|dgrad",
    "matrix products": "nvjet|gemm|cublas",
    "the delta rule": "^chunk_|wy_repr|recompute_w_u",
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


def padded_delta_net(layer, kernels, hidden_states, **_):
    """transformers' layer on Paceline's kernels, which are faster than its own."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, _ = chunk_gated_delta_rule(*rule_inputs(layer, hidden_states, kernels))
    return layer_output(layer, hidden_states, out, kernels)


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

        apply_liger_kernel_to_qwen3_5(model=model, fused_linear_cross_entropy=False)
        for module in model.modules():
            if isinstance(module, modeling_qwen3_5.Qwen3_5GatedDeltaNet):
                module.forward = partial(padded_delta_net, module, Kernels.in_triton(has_fla=True))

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

    def prepare(batch, budget):
        def work():
            engine.setup = engine.setup.model_copy(update={"token_budget": budget})
            engine.backward(batch, LOSS)
            norm = optimizer.step(lr=0.0)
            if engine.setup.token_budget < budget:  # It has gone on with shorter rows.
                raise torch.OutOfMemoryError
            return norm

        return work

    return prepare


def cost_and_norm(name, prepare, workload, budget):
    """None if it does not fit. Shown at once, so that a run which is cut short still tells something."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        work, norms = prepare(workload.batch(), budget), []
        result = measure(lambda: norms.append(work()), REPEATS), norms[-1]
    except torch.OutOfMemoryError:
        result = None
    print(f"{name}, {workload.name}, {budget:,} tokens: {result or 'out of memory'}", file=sys.stderr)
    return result


def results_of(name, prepare):
    cases = product(WORKLOADS, BUDGETS)
    return {case: result for case in cases if (result := cost_and_norm(name, prepare, *case))}


def print_comparison(ours, theirs):
    """Each of Paceline's budgets is held against the best of transformers'."""

    def cell(result):
        return f"{result[0].seconds:.2f} s, {result[0].peak_gib:.1f} GiB" if result else "out of memory"

    rows = []
    for case in product(WORKLOADS, BUDGETS):
        workload, budget = case
        fitting = [result for (own, _), result in theirs.items() if own == workload]
        ratio = norms = ""
        if fitting and case in ours:
            (our, our_norm), (best, their_norm) = ours[case], min(fitting)
            ratio, norms = f"{best.seconds / our.seconds:.2f}", f"{our_norm:.6g}, {their_norm:.6g}"
        rows.append(
            [workload.name, f"{budget:,}", cell(ours.get(case)), cell(theirs.get(case)), ratio, norms]
        )
    print_table(["Workload", "Tokens", "Paceline", "transformers", "Ratio", "Gradient norms"], rows)


def require_the_delta_rule():
    """Without the package, both sides would quietly run plain PyTorch."""
    if not find_spec("fla"):
        raise SystemExit("install flash-linear-attention first: it comes with the vllm extra")
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    if IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        raise SystemExit("on this GPU, flash-linear-attention's backward pass needs Triton 3.7.1 or later")


def main():
    if ON_GPU:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # Neither side loses room to gaps.
        require_the_delta_rule()
    print_setting("transformers", *(("triton", "trl", "liger-kernel", "fla-core") if ON_GPU else ()))
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device=DEVICE, rank=0, ranks=1, timeout=600))
    folder = prepared()
    with patch.dict(vars(modeling_qwen3_5)):  # Liger's rotation must not stay behind for the engine.
        theirs = results_of("transformers", peers(folder))
    gc.collect()
    print_comparison(results_of("Paceline", prepare := paceline(folder)), theirs)
    if ON_GPU:  # last: a profiler slows all that follows it
        works = {workload.name: prepare(workload.batch(), LINEAR_ATTENTION_BUDGET) for workload in WORKLOADS}
        profiles = [kernel_milliseconds(work, KERNELS) for work in works.values()]
        rows = [[kind, *(f"{profile[kind]:.0f}" for profile in profiles)] for kind in KERNELS]
        print_table(["Paceline's kernels, ms", *works], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
