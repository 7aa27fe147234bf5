"""The trainer's estimated memory beside its measured peak, on one GPU: `python -m benchmarks.memory [names]`.

Each size has its own process. They build their models and compile side by side, then take the GPU in turn.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from paceline.workers.runtime.hardware import inspect_gpus, visible_gpus

# The one that needs the most runs last, when the other processes have left the GPU.
LORA = {"0.6B": None, "8B": {}, "4B": None}
PROMPT_TOKENS = 128
READY, RESULT = "READY", "RESULT "
MINIATURE = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 8}


def config_of(name, **changes):
    from benchmarks.shapes import qwen3
    from benchmarks.workloads import CONFIG, DEVICE

    sizes = MINIATURE if DEVICE == "cpu" else {}
    return qwen3(name, **sizes | {"vocab_size": CONFIG.vocab_size} | changes)


def random_model(name):
    """The folder of a model of that shape, with a tokenizer whose words are w1, w2 and so on."""
    from benchmarks.random_models import word_tokenizer
    from benchmarks.workloads import CONFIG, DEVICE, SCRATCH

    folder = SCRATCH / f"random-{name}-{DEVICE}"
    if not (folder / "tokenizer.json").exists():
        write_model(config_of(name), folder)
        word_tokenizer(CONFIG).save_pretrained(folder)
    return folder


def write_model(config, folder):
    import torch

    from benchmarks.workloads import DEVICE
    from paceline.workers.engine.state.storage import write_safetensors
    from paceline.workers.hf.shape import ModelShape

    generator = torch.Generator(DEVICE).manual_seed(0)

    def tensor(shape):
        values = torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
        return values.normal_(std=0.02, generator=generator) if len(shape) > 1 else values

    shutil.rmtree(folder, ignore_errors=True)
    config.save_pretrained(folder)
    write_safetensors(((name, tensor(shape)) for name, shape in ModelShape.of(config).shapes.items()), folder)
    return folder


def full_rows(budget, vocabulary, version):
    """Two groups, each of which fills a row: the second meets the gradients of the first."""
    import numpy as np
    import torch

    from paceline.protocol.batch import Batch, Completion

    random, length = np.random.default_rng(0), (budget - PROMPT_TOKENS) // 8 + 1

    def ids(count):
        return random.integers(1, vocabulary, count).tolist()

    def group():
        completions = [Completion(ids(length), [-12.0] * length, [version] * length, False) for _ in range(8)]
        return Batch.of_group(ids(PROMPT_TOKENS), completions)

    batch = Batch.joined([group(), group()])
    batch.tokens.advantage = batch.per_token(torch.from_numpy(random.standard_normal(16, "f")))
    return batch


def two_steps(folder, memory_inputs, memory):
    import torch

    from benchmarks.workloads import DEVICE
    from paceline.protocol.messages import EngineSetup, ModelSource, TrainerSetup, TrainRequest
    from paceline.services.plan.lora import resolve_lora
    from paceline.workers.trainer import Trainer

    job, shape = memory_inputs.job, memory_inputs.shape
    engine = EngineSetup(
        model=ModelSource(name=str(folder)),
        device=DEVICE,
        precision="bfloat16",
        token_budget=memory.trainer_budget,
        compile=DEVICE == "cuda",
        kernels="triton" if DEVICE == "cuda" else "torch",
        checkpointing=memory.checkpointing,
        lora=job.lora and resolve_lora(job.lora, shape),
    )
    trainer = Trainer(
        TrainerSetup(
            engine=engine, algorithm=job.algorithm, optimizer=job.optimizer, offloads_optimizer=memory.offload
        )
    )
    # A job's trainer also holds a sync's two buckets.
    _buckets = torch.empty(
        2, memory_inputs.parameter_counts.largest_piece, dtype=torch.bfloat16, device=DEVICE
    )
    return [
        trainer.train(
            TrainRequest(step=step, lr=1e-6), full_rows(memory.trainer_budget, shape.vocabulary, step - 1)
        )
        for step in (1, 2)
    ]


def measure(name, gpu_capacity):
    import gc

    import torch

    from benchmarks.shapes import demand_of
    from benchmarks.workloads import DEVICE, SCRATCH
    from paceline.protocol.messages import Rendezvous
    from paceline.services.plan.limits.cluster import GIB, Cluster
    from paceline.services.plan.search.advice import plan_cluster
    from paceline.workers.runtime.rendezvous import join_process_group, open_store

    settings = {"lora": LORA[name], "trainer": {"token_budget": None if gpu_capacity else 256}}
    settings["rollout"] = {"max_new_tokens": 512 if gpu_capacity else 8}
    memory_inputs = demand_of(config_of(name), PROMPT_TOKENS, **settings)
    cluster = replace(Cluster.of(1), gpu_bytes=gpu_capacity) if gpu_capacity else Cluster.of(1)
    memory = plan_cluster(memory_inputs, cluster).memory
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device=DEVICE, rank=0, ranks=1, timeout=600))
    # A model of one layer compiles the same block, and leaves room for the other processes.
    short = config_of(name, num_hidden_layers=1, vocab_size=1024)
    short_demand = demand_of(short, PROMPT_TOKENS, **settings)
    warm_up = write_model(short, SCRATCH / f"random-{name}-one-layer")
    with ThreadPoolExecutor() as threads:
        folder = threads.submit(random_model, name)
        two_steps(warm_up, short_demand, memory)
    shutil.rmtree(warm_up)
    gc.collect()
    torch.cuda.empty_cache()
    print(f"\n{READY}", flush=True)
    input()

    steps = two_steps(folder.result(), memory_inputs, memory)
    estimate, peak = memory.trainer_tensor_bytes / GIB, max(step.peak_memory_gib for step in steps)
    row = [
        *(name, "all" if LORA[name] is None else "LoRA", f"{memory.trainer_budget:,}", memory.checkpointing),
        *(f"{estimate:.1f}", f"{peak:.1f}", f"{estimate / peak:.2f}"),
        f"{torch.cuda.max_memory_reserved() / GIB:.1f}",
        *(", ".join(f"{getattr(step, key):.4g}" for step in steps) for key in ("loss", "grad_norm")),
    ]
    print(f"\n{RESULT}{json.dumps(row)}", flush=True)
    torch.distributed.destroy_process_group()


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main(names, gpu_gib):
    """Rows are printed as they come, and one size's failure does not cost the others."""
    if unknown := set(names) - set(LORA):
        sys.exit(f"no size is called {min(unknown)}; choose from {', '.join(LORA)}")
    gpus = visible_gpus()[:1]
    gpu_capacity = int(gpu_gib * 2**30) or (inspect_gpus(gpus).gpu_bytes if gpus else 0)
    environment = os.environ | {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "GLOO_SOCKET_IFNAME": "lo"}
    header = ["Shape", "Trains", "Row", "Checkpointing", "Estimate, GiB", "Peak, GiB", "Ratio"]
    header += ["Reserved, GiB", "Losses", "Gradient norms"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    failed = []
    with ExitStack() as stack:
        children = {}
        for name in (name for name in LORA if name in names or not names):
            call = f"from benchmarks.memory import measure; measure({name!r}, {gpu_capacity})"
            children[name] = stack.enter_context(subprocess.Popen([sys.executable, "-c", call], **pipes))
        for child in children.values():
            any(line.startswith(READY) for line in child.stdout)
        print_row(header)
        print_row(["---"] * len(header))
        for name, child in children.items():
            if result := child.communicate("\n")[0].partition(RESULT)[2]:
                print_row(json.loads(result.splitlines()[0]))
            else:
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gpu-gib", type=float, default=0, help="plan as for a smaller GPU")
    main(**vars(parser.parse_args()))
