"""Forward and backward over whole workloads, without the optimizer, beside the best methods of the peers.

`python -m benchmarks.engine.trainer [0.6B | 4B]`
"""

import gc
import re
import sys
from collections import Counter

import torch
import torch.distributed as dist
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from benchmarks.engine.attention import block_mask, flash_varlen, packed_rows
from benchmarks.engine.head import trl_logprobs
from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.random_models import prepared_model
from benchmarks.workloads import DEVICE, WORKLOADS
from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.messages import EngineSetup, ModelSource, Rendezvous
from paceline.services.plan.memory.budget import GPU_BUDGET
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.runtime.rendezvous import join_process_group, open_store

LOSS = PolicyGradientLoss(GrpoSpec(), version=0)
BUDGETS = {"0.6B": GPU_BUDGET, "4B": 8192}  # Longer rows at 4B would not fit an 80 GB GPU.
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


def paceline(folder, budget):
    """Its time includes packing, and moving the batch to the GPU and the scores back."""
    engine = engine_on(folder, token_budget=budget)

    def prepare(batch):
        def work():
            engine.backward(batch, LOSS)
            norm = torch.nn.utils.get_total_norm([p.grad for p in engine.parameters.values()])
            for parameter in engine.parameters.values():
                parameter.grad = None
            return norm.item()

        return work

    return prepare


def liger_with_varlen(folder, budget):
    """transformers with Liger's layers, and a prefix tree by varlen attention."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    def attention(_module, q, k, v, _mask, attend, **_):
        return attend(*(heads.transpose(1, 2) for heads in (q, k, v))), None

    apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False)
    AttentionInterface.register("prefix_tree", attention)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="prefix_tree"
    )
    model.cuda().train()

    def states(ids, positions, attend):
        return model.model(ids, position_ids=positions, use_cache=False, attend=attend)[0]

    return lambda batch: peer_work(model, states, batch, packed_rows(batch, budget), flash_varlen)


def torchtitan_with_flex(folder, budget):
    """torchtitan's own model with compiled blocks, and a shared prefix by FlexAttention."""
    model = torchtitan_model(folder)
    for block in model.layers.values():
        block.compile(fullgraph=True, dynamic=False)

    def prepare(batch):
        return peer_work(model, model, batch, packed_rows(batch, budget, of_one_length=True), block_mask)

    return prepare


def torchtitan_model(folder):
    """It returns its last hidden states."""
    from safetensors.torch import load_file
    from torchtitan.models import qwen3
    from torchtitan.models.common.rope import CosSinRoPE

    given = AutoConfig.from_pretrained(folder)
    dim, vocabulary, theta = given.hidden_size, given.vocab_size, given.rope_parameters["rope_theta"]
    config = qwen3.Qwen3Model.Config(
        dim=dim,
        vocab_size=vocabulary,
        enable_weight_tying=True,
        tok_embeddings=qwen3.Embedding.Config(num_embeddings=vocabulary, embedding_dim=dim),
        norm=qwen3._qwen3_norm(dim),
        lm_head=qwen3.Linear.Config(in_features=dim, out_features=vocabulary),
        layers=qwen3._build_qwen3_layers(
            n_layers=given.num_hidden_layers,
            dim=dim,
            n_heads=given.num_attention_heads,
            n_kv_heads=given.num_key_value_heads,
            head_dim=given.head_dim,
            hidden_dim=given.intermediate_size,
            attn_backend="flex",
            rope=CosSinRoPE.Config(dim=given.head_dim, max_seq_len=GPU_BUDGET, theta=theta),
        ),
    )
    with torch.device(DEVICE):
        model = config.build()
    for parameter in model.parameters():  # The table of rotations stays in float32.
        parameter.data = parameter.data.bfloat16()
    tensors = load_file(folder / "model.safetensors", DEVICE)
    model.load_state_dict(qwen3.Qwen3StateDictAdapter(config, None).from_hf(tensors))
    model._skip_lm_head = True
    return model


def peer_work(model, states, batch, rows, attention_of):
    """A peer has bfloat16 weights and TRL's head. Its rows and masks are ready before the clock starts."""
    weights = -batch.tokens.advantage * batch.tokens.loss_weight

    def ready(row):
        tensors = row.ids, row.positions, row.sources, row.targets, weights[row.token_indices]
        return attention_of(row.segments), *(tensor.cuda() for tensor in tensors)

    rows = [ready(row) for row in rows]

    def work():
        for attention, ids, positions, sources, targets, weight in rows:
            hidden = states(ids[None], positions[None], attention)[0, sources]
            (trl_logprobs(hidden, model.lm_head.weight, targets) @ weight).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
        return norm.item()

    return work


PEERS = {"torchtitan, FlexAttention": torchtitan_with_flex, "Liger, varlen": liger_with_varlen}


def works_of(contender, size):
    gc.collect()
    torch.cuda.empty_cache()
    prepare = contender(prepared_model(size, WORKLOADS[0]), BUDGETS[size])
    return [prepare(workload.batch()) for workload in WORKLOADS]


def seconds_of(name, works):
    """It also prints them with the gradient's norm, which shows that all methods compute the same."""
    costs = [measure(work, 3) for work in works]
    cells = (
        f"{cost.seconds:.3f} s, {cost.peak_gib:.1f} GiB, norm {work():.4g}"
        for cost, work in zip(costs, works, strict=True)
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return [cost.seconds for cost in costs]


def kernel_milliseconds(work, kinds=KERNELS):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    times = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            kind = next(kind for kind, pattern in kinds.items() if re.search(pattern, event.name()))
            times[kind] += event.duration_ns() / 1e6
    return times


def main(size="0.6B"):
    print_setting("triton", "torchtitan", "transformers", "trl", "liger-kernel")
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device="cuda", rank=0, ranks=1, timeout=600))
    print(f"| {size} | {' | '.join(workload.name for workload in WORKLOADS)} |")
    theirs = [seconds_of(name, works_of(peer, size)) for name, peer in PEERS.items()]
    ours = seconds_of("Paceline", our_works := works_of(paceline, size))
    ratios = (f"{min(peers) / our:.2f}" for our, *peers in zip(ours, *theirs, strict=True))
    print(f"| Ratio to the faster peer | {' | '.join(ratios)} |\n", flush=True)
    profiles = [kernel_milliseconds(work) for work in our_works]  # last: a profiler slows all that follows it
    rows = [[kind, *(f"{profile[kind]:.0f}" for profile in profiles)] for kind in KERNELS]
    print_table(["Paceline's kernels, ms", *(workload.name for workload in WORKLOADS)], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
