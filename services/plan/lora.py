"""A job's `lora` section, resolved against the model's layers and any adapter that it starts from."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file

from paceline.protocol.config.engines import LoraSpec
from paceline.protocol.config.job_file import describe_problems
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.messages import LoraSetup, ModelSource
from paceline.services.plan.pretrained import fetch, pinned
from paceline.workers.hf.files import ADAPTER_WEIGHTS
from paceline.workers.hf.lora_tensors import EXPERT_MATRICES, PEFT_PREFIX, peft_names, to_peft, trained_shapes
from paceline.workers.hf.shape import ModelShape

ADAPTER_CONFIG = "adapter_config.json"
_USUAL_RANK = 16
_PEFT_KEYS = {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dropout": "lora_dropout"}
# PEFT's variants that compute something else, or that belong to changed base weights.
_PEFT_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "rank_pattern", "alpha_pattern"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "loftq_config"),
)


def resolve_lora(spec: LoraSpec, shape: ModelShape, revision: str | None = None) -> LoraSetup:
    """`revision` is the Hub commit of the starting adapter."""
    lora = _resolved(spec, shape, revision)
    if lora.dropout and set(lora.targets) & set(shape.routed_experts):
        raise BadInput("lora.dropout does not go with adapters on routed experts, which PEFT could not load")
    return lora


def _resolved(spec: LoraSpec, shape: ModelShape, revision: str | None) -> LoraSetup:
    given = spec.model_dump(include=set(_PEFT_KEYS), exclude_none=True)
    scalar_head = [_module(shape.head)] if shape.scalar_head else []
    in_full = _in_full([*(spec.train_in_full or []), *scalar_head], shape)
    if spec.adapter is None:
        usual = {"rank": _USUAL_RANK, "alpha": 2 * (spec.rank or _USUAL_RANK)}
        return LoraSetup(
            **usual | given, targets=_targets(spec.targets, in_full, shape), train_in_full=in_full
        )

    source = ModelSource(name=spec.adapter, revision=revision)
    folder = fetch("adapter", source, ADAPTER_CONFIG, with_weights=True)
    try:
        stored = _read_adapter(folder, shape)
    except BadInput as error:
        raise BadInput(f"adapter '{spec.adapter}' {error}") from None
    if spec.targets:
        given["targets"] = _targets(spec.targets, in_full, shape)
    for key, value in given.items():
        if key != "dropout" and value != getattr(stored, key):
            own = "other layers" if key == "targets" else getattr(stored, key)
            raise BadInput(
                f"lora.{key} is {getattr(spec, key)}, but the adapter was made with {own}; leave it unset"
            )
    in_full = sorted({*in_full, *stored.train_in_full})
    _refuse_overlap(stored.targets, in_full)
    return stored.model_copy(update=given | {"adapter": pinned(source, folder), "train_in_full": in_full})


def peft_config(lora: LoraSetup, shape: ModelShape, base: ModelSource) -> dict[str, Any]:
    saved = [*lora.train_in_full]
    if shape.tied and shape.embedding in trained_shapes(shape, lora):
        saved.append(_module(shape.head))
    experts = [target for target in lora.targets if target in shape.routed_experts]
    linears = [target for target in lora.targets if target not in experts]
    return {theirs: getattr(lora, ours) for ours, theirs in _PEFT_KEYS.items()} | {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if shape.scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "target_modules": _shortest_names(linears, shape),
        "target_parameters": [f"{each}.{matrix}" for each in experts for matrix in EXPERT_MATRICES] or None,
        "modules_to_save": saved or None,
        "bias": "none",
        "inference_mode": True,
    }


def _targets(names: list[str] | None, in_full: list[str], shape: ModelShape) -> list[str]:
    linears, chosen = [linear for linear in _adaptable(shape) if not _is_router(linear, shape)], set[str]()
    adaptable = [*linears, *shape.routed_experts]
    for name in names or ["all-linear"]:
        if name == "all-linear":
            chosen.update(linear for linear in linears if not _is_within(linear, in_full))
        elif found := _matching([name], adaptable):
            chosen.update(found)
        elif not shape.routed_experts and _matching([name], _expert_modules(shape)):
            raise BadInput(
                f"lora.targets: the routed experts of a '{shape.architecture}' model take no adapter; "
                f"leave out '{name}'"
            )
        else:
            known = sorted({_last(module) for module in adaptable})
            hint = suggestion(name, known)
            if _matching([name], [_module(shape.embedding), _module(shape.head)]):
                hint = "name it in lora.train_in_full"
            elif shape.experts:
                hint = f"choose from {', '.join(known)}"
            raise BadInput(f"lora.targets: '{name}' matches no linear layer in the model's blocks; {hint}")
    if not (targets := [module for module in adaptable if module in chosen]):
        raise BadInput(f"lora: this '{shape.architecture}' model has no plain linear layer left to adapt")
    _refuse_overlap(targets, in_full)
    return targets


def _in_full(names: list[str], shape: ModelShape) -> list[str]:
    parts = [name.split(".") for name in (*shape.shapes, shape.head)]
    modules = sorted({".".join(path[:length]) for path in parts for length in range(1, len(path))})
    for name in names:
        if not _matching([name], modules):
            hint = suggestion(
                name, sorted({_last(module) for module in modules if not _last(module).isdigit()})
            )
            raise BadInput(f"lora.train_in_full: '{name}' matches no module of the model; {hint}")
    return _untied(_matching(names, modules), shape)


def _read_adapter(folder: Path, shape: ModelShape) -> LoraSetup:
    try:
        config, tensors = (
            json.loads((folder / ADAPTER_CONFIG).read_bytes()),
            load_file(folder / ADAPTER_WEIGHTS),
        )
        spec = LoraSpec(**{ours: config.get(theirs) for ours, theirs in _PEFT_KEYS.items()})
    except ValidationError as error:
        raise BadInput(f"has bad settings: {describe_problems(error.errors())}") from None
    except (OSError, ValueError, AttributeError, SafetensorError) as error:
        raise BadInput(f"has no readable settings and safetensors weights: {error}") from None
    variants = [key for key in _PEFT_VARIANTS if config.get(key)]
    variants += [
        f"{key}: {config.get(key)}"
        for key, plain in (("peft_type", "LORA"), ("bias", "none"))
        if config.get(key, plain) != plain
    ]
    start = str(config.get("init_lora_weights"))
    if start.lower().startswith(("pissa", "olora", "corda", "lora_ga")):
        variants.append(f"init_lora_weights: {start}")
    if variants:
        raise BadInput(f"uses {' and '.join(variants)}, which Paceline does not support")

    names = [key.removeprefix(PEFT_PREFIX) for key in tensors]
    adapted = {name.split(".lora_")[0].removesuffix(".base_layer") for name in names if ".lora_" in name}
    saved = {_module(name) for name in names if ".lora_" not in name}
    if foreign := adapted.difference(_adaptable(shape), shape.routed_experts):
        raise BadInput(f"adapts {min(foreign)}, which is no linear layer in this model's blocks")
    if not adapted or spec.rank is None or spec.alpha is None:
        raise BadInput("adapts no layer, or lacks 'r' or 'lora_alpha'")
    lora = LoraSetup(
        **spec.model_dump(include=set(_PEFT_KEYS), exclude_none=True),
        targets=[module for module in (*shape.linears, *shape.routed_experts) if module in adapted],
        train_in_full=_untied(saved, shape),
    )
    _check_tensors(tensors, lora, shape)
    return lora


def _check_tensors(tensors: dict[str, torch.Tensor], lora: LoraSetup, shape: ModelShape) -> None:
    shapes, names = shape.shapes | trained_shapes(shape, lora), peft_names(shape, lora)
    embedding, head = (
        tensors.get(PEFT_PREFIX + name, torch.empty(0)) for name in (shape.embedding, shape.head)
    )
    if shape.tied and not torch.equal(embedding, head):
        raise BadInput(
            "unties the model's embedding and head, which Paceline keeps as one; "
            "merge it with PEFT, and name the result as 'model'"
        )
    for key in {**names, **tensors}:
        found = tuple(tensors[key].shape) if key in tensors else "absent"
        expected: object = "absent"
        if key in names:
            expected = tuple(to_peft(names[key], torch.empty(shapes[names[key]], device="meta")).shape)
        if found != expected:
            raise BadInput(f"does not fit the model: {key} is {found}, and should be {expected}")


def _refuse_overlap(targets: list[str], in_full: list[str]) -> None:
    if both := [target for target in targets if _is_within(target, in_full)]:
        raise BadInput(f"lora: {both[0]} has an adapter, so it cannot be in lora.train_in_full too")


def _adaptable(shape: ModelShape) -> list[str]:
    def is_bypassed(linear: str) -> bool:
        """Mamba's fused kernels read these weights without calling the layer."""
        return (
            _last(linear) in ("out_proj", "dt_proj")
            and not shape.convolution
            and f"{_module(linear)}.A_log" in shape.shapes
        )

    return [
        linear for linear in shape.linears if _is_within(linear, shape.blocks) and not is_bypassed(linear)
    ]


def _is_router(linear: str, shape: ModelShape) -> bool:
    """No other listed architecture routes with a plain linear layer. An unlisted one that does keeps its
    adapter there, as its checkpoints hold one.
    """
    return shape.architecture == "gemma4" and linear.endswith(".router.proj")


def _expert_modules(shape: ModelShape) -> list[str]:
    return [_module(tensor) for tensor in shape.shapes if shape.is_expert(tensor)]


def _shortest_names(targets: list[str], shape: ModelShape) -> list[str]:
    """Writes `q_proj` where that means just these layers, as people and other tools expect."""
    short = sorted({_last(target) for target in targets})
    if shape.experts or shape.has_unused_parts:  # PEFT would take the short names to mean those too.
        return targets
    return short if _matching(short, shape.linears) == targets else targets


def _untied(modules: Iterable[str], shape: ModelShape) -> list[str]:
    """Lists a tied head under its embedding's name."""
    same = {_module(shape.head): _module(shape.embedding)} if shape.tied else {}
    return sorted({same.get(module, module) for module in modules})


def _matching(names: Iterable[str], modules: Iterable[str]) -> list[str]:
    endings = tuple(f".{name}" for name in names)
    return [module for module in modules if f".{module}".endswith(endings)]


def _is_within(module: str, parents: Iterable[str]) -> bool:
    return f"{module}.".startswith(tuple(f"{parent}." for parent in parents))


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _last(module: str) -> str:
    return module.rpartition(".")[2]
