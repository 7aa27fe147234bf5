"""Forward and backward over a whole workload, without the optimizer, beside the best method of the peers."""

import gc
import re
from collections import Counter

import torch
import torch.distributed as dist
from transformers import AttentionInterface, AutoModelForCausalLM

from benchmarks.engine.attention import flash_varlen, packed_rows
from benchmarks.engine.head import trl_logprobs
from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.workloads import WORKLOADS, prepared
from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.messages import EngineSetup, ModelSource, Rendezvous
from paceline.services.plan.memory.budget import GPU_BUDGET
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.runtime.rendezvous import join_process_group, open_store

LOSS = PolicyGradientLoss(GrpoSpec(), version=0)
PEER_BUDGET = 16_384
KERNELS = {
    "matrix products": "nvjet|gemm|cublas",
    "attention": "^(forward|query_gradient|key_gradient)_kernel",
    "the head's softmax": "_statistics_kernel",
    "norms, rotation and activations": "^triton_|_norm_and_rotate",
    "gradient sums, casts and the rest": "",
}


def engine_setup(folder, **changes):
    settings = {"device": "cuda", "precision": "bfloat16", "kernels": "triton"}
    settings |= {"token_budget": GPU_BUDGET, "compile": True, "checkpointing": "selective"}
    return EngineSetup(model=ModelSource(name=str(folder)), **settings | changes)


def engine_on(folder, **changes):
    return Engine(engine_setup(folder, **changes), trainable=True)


def paceline(folder):
    """Its time includes packing, and moving the batch to the GPU and the scores back."""
    engine = engine_on(folder)

    def prepare(batch):
        def work():
            engine.backward(batch, LOSS)
            norm = torch.nn.utils.get_total_norm([p.grad for p in engine.parameters.values()])
            for parameter in engine.parameters.values():
                parameter.grad = None
            return norm.item()

        return work

    return prepare


def peers(folder):
    """transformers with Liger's layers, a prefix tree by varlen attention, and TRL's head.

    Its weights and gradients are bfloat16, and its rows are packed and on the GPU before the clock starts.
    """
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    def attention(_module, q, k, v, _mask, attend, **_):
        return attend(*(heads.transpose(1, 2) for heads in (q, k, v))), None

    apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False)
    AttentionInterface.register("prefix_tree", attention)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="prefix_tree"
    )
    model.cuda().train()

    def prepare(batch):
        weights = -batch.tokens.advantage * batch.tokens.loss_weight
        rows = [
            (
                flash_varlen(row.segments),
                *(
                    x.cuda()
                    for x in (row.ids, row.positions, row.sources, row.targets, weights[row.token_indices])
                ),
            )
            for row in packed_rows(batch, PEER_BUDGET)
        ]

        def work():
            for attend, ids, positions, sources, targets, weight in rows:
                hidden = model.model(ids[None], position_ids=positions[None], use_cache=False, attend=attend)[
                    0
                ]
                (trl_logprobs(hidden[0, sources], model.lm_head.weight, targets) @ weight).backward()
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
            model.zero_grad()
            return norm.item()

        return work

    return prepare


def works_of(contender, folder):
    gc.collect()
    prepare = contender(folder)
    return [prepare(workload.batch()) for workload in WORKLOADS]


def costs(works):
    return [(measure(work, 3), work()) for work in works]


def kernel_milliseconds(work, kinds=KERNELS):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    times = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            kind = next(kind for kind, pattern in kinds.items() if re.search(pattern, event.name()))
            times[kind] += event.duration_ns() / 1e6
    return times


def main():
    print_setting("triton", "torchtitan", "transformers", "trl", "liger-kernel")
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device="cuda", rank=0, ranks=1, timeout=600))
    folder = prepared(WORKLOADS[0]) / "model"
    theirs = costs(works_of(peers, folder))
    ours = costs(our_works := works_of(paceline, folder))
    rows = [
        [
            workload.name,
            *(f"{cost.seconds:.3f} s, {cost.peak_gib:.1f} GiB" for cost in (our, their)),
            f"{their.seconds / our.seconds:.2f}",
            f"{our_norm:.4g}, {their_norm:.4g}",
        ]
        for workload, (our, our_norm), (their, their_norm) in zip(WORKLOADS, ours, theirs, strict=True)
    ]
    print_table(["Workload", "Paceline", "Peers", "Ratio", "Gradient norms"], rows)
    profiles = [kernel_milliseconds(work) for work in our_works]  # last: a profiler slows all that follows it
    rows = [[kind, *(f"{profile[kind]:.0f}" for profile in profiles)] for kind in KERNELS]
    print_table(["Paceline's kernels, ms", *(workload.name for workload in WORKLOADS)], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
