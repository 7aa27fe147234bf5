"""Refusing layouts and memory settings that a model or a device cannot honour, on any cluster."""

from collections.abc import Mapping

import torch

from paceline.protocol.config.engines import EngineSpec, ParallelSpec
from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Hardware
from paceline.workers.hf.shape import ModelShape

BEYOND_VLLM = ("falcon_h1", "gpt2")  # It holds their weights in forms that cannot be read back.
_TORCHTITAN_AXES = ("tensor", "context", "pipeline", "expert")
_TURING, _AMPERE = (7, 5), (8, 0)  # compute capabilities


def check_layouts(
    job: JobSpec, shape: ModelShape, others: Mapping[EngineRole, ModelShape] | None = None
) -> None:
    """`others` are the shapes of roles that are no copy of the policy."""
    for role, engine in job.engines().items():
        check_engine(role, engine, (others or {}).get(role, shape))
    if job.rollout.needs_vllm and shape.architecture in BEYOND_VLLM:
        raise BadInput(
            f"the 'rollout' settings need vLLM, whose '{shape.architecture}' weights cannot be verified; "
            "leave rollout.engine, tensor and cache_gib unset"
        )
    if job.rollout.routing_replay and not shape.experts:
        raise BadInput("'rollout.routing_replay' is set, but the model has no experts")
    check_rollout_tensor(job.rollout.tensor, shape)
    check_offload(job, on_cpu=job.device == "cpu", separate=job.placement == "separate")


def check_engine(role: EngineRole, engine: EngineSpec, shape: ModelShape) -> None:
    if shape.on_torchtitan:
        _check_parallel(f"{role}.parallel", engine.parallel, shape)
    else:
        _check_transformers_engine(role, engine, shape)


def check_gpu(job: JobSpec, hardware: Hardware) -> None:
    needed = int((torch.version.cuda or "0").partition(".")[0])
    if hardware.driver_cuda[0] < needed:
        raise BadInput(
            "the NVIDIA driver supports CUDA {}.{}".format(*hardware.driver_cuda)
            + f", and torch needs CUDA {needed}; update the driver, or set device: cpu"
        )
    gpu = "the {} has compute capability {}.{}".format(hardware.gpu_name, *hardware.capability)
    if hardware.capability < _TURING:
        raise BadInput(f"{gpu}, and torch needs 7.5; take a newer GPU, or set device: cpu")
    plain = {"precision": "float32"} | {f"{role}.kernels": "torch" for role in job.engines()}
    if job.algorithm.is_online:
        plain["rollout.engine"] = "transformers"
    missing = [f"{key}={value}" for key, value in plain.items() if job.value_of(key) != value]
    if hardware.capability < _AMPERE and missing:
        raise BadInput(
            f"{gpu}, and bfloat16 and Paceline's kernels need 8.0, as on an A100 or an RTX 3090; "
            f"take a newer GPU, or run far more slowly with `{' '.join(missing)}`"
        )


def check_offload(job: JobSpec, *, on_cpu: bool, separate: bool) -> None:
    for role, engine in job.engines().items():
        if engine.cpu_offload and on_cpu:
            raise BadInput(f"{role}.cpu_offload has no effect on the CPU, where all is on the host already")
    if (offload := job.trainer.idle_offload) in ("auto", "none"):
        return
    if on_cpu:
        raise BadInput(
            f"trainer.idle_offload: {offload} has no effect on the CPU, where all is on the host already"
        )
    if separate:
        raise BadInput(
            f"trainer.idle_offload: {offload} makes room for a rollout engine on the trainer's GPUs, "
            "and this job's roles are placed on separate ones"
        )


def _check_transformers_engine(role: str, engine: EngineSpec, shape: ModelShape) -> None:
    reason = f"this '{shape.architecture}' model runs on its transformers implementation"
    for axis in _TORCHTITAN_AXES:
        if (degree := getattr(engine.parallel, axis)) > 1:
            raise BadInput(
                f"{role}.parallel.{axis}: {degree} is not supported: {reason}, "
                "which takes only fsdp and replicate"
            )
    if engine.compile:
        raise BadInput(f"{role}.compile: true is not supported: {reason}, which is not compiled")


def _check_parallel(key: str, parallel: ParallelSpec, shape: ModelShape) -> None:
    tensor, context = parallel.tensor, parallel.context
    sizes = {f"{shape.heads} heads": shape.heads, f"{shape.kv_heads} key-value heads": shape.kv_heads}
    if shape.feed_forward % tensor and has_dense_layers(shape):
        sizes[f"feed-forward width of {shape.feed_forward}"] = shape.feed_forward
    if undivided := [name for name, size in sizes.items() if size % tensor]:
        raise BadInput(f"{key}.tensor: {tensor} does not divide the model's {' or '.join(undivided)}")

    heads, kv_heads = shape.heads // tensor, shape.kv_heads // tensor
    whose = "the model has" if tensor == 1 else f"each rank has under tensor: {tensor}"
    if heads % context:
        raise BadInput(f"{key}.context: {context} does not divide the {heads} heads that {whose}")
    if kv_heads % context and context % kv_heads:
        raise BadInput(
            f"{key}.context: {context} must divide the {kv_heads} key-value heads that {whose}, "
            "or be a multiple of them"
        )
    if parallel.pipeline > shape.layers:
        raise BadInput(f"{key}.pipeline: {parallel.pipeline} exceeds the model's {shape.layers} layers")

    if parallel.expert > 1 and not shape.experts:
        raise BadInput(
            f"{key}.expert: {parallel.expert} needs experts, and this '{shape.architecture}' model has none"
        )
    if shape.experts % (spread := parallel.expert_ranks):
        raise BadInput(
            f"{key} spreads each layer's experts over {spread} ranks (expert: {parallel.expert}, "
            f"tensor: {tensor}), which does not divide the model's {shape.experts} experts"
        )


def has_dense_layers(shape: ModelShape) -> bool:
    experts = [name for name in shape.shapes if shape.is_expert(name)]
    return not all(any(name.startswith(f"{block}.") for name in experts) for block in shape.blocks)


def check_rollout_tensor(tensor: int, shape: ModelShape) -> None:
    if tensor > 1 and (shape.vision_encoder or shape.convolution or shape.architecture in BEYOND_VLLM):
        raise BadInput(
            f"rollout.tensor: {tensor} is not supported for a '{shape.architecture}' model; add replicas"
        )
    if (
        shape.heads % tensor
        or shape.feed_forward % tensor
        or (shape.kv_heads % tensor and tensor % shape.kv_heads)
    ):
        raise BadInput(
            f"rollout.tensor: {tensor} does not divide the model's {shape.heads} heads, "
            f"{shape.kv_heads} key-value heads and feed-forward width of {shape.feed_forward}"
        )
