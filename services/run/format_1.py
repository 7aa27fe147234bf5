"""Reading the run folders and checkpoints of format 1 as those of today's format.

A format 1 manifest holds no settings, code or held-out rows, and knows a model by its tensors' first rows.
The settings come from the folder's copy of the job. What was never recorded counts as unchanged.

No other module tests for format 1: the functions here pass a newer manifest through as it is.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from paceline.protocol.config.data import BUILTIN_DATA
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import dump_job
from paceline.protocol.messages import LoraSetup, ModelSource
from paceline.protocol.records import (
    Change,
    CheckpointManifest,
    EvalRecord,
    Event,
    ExportRecord,
    History,
    PinnedModel,
)
from paceline.services.plan.lora import ADAPTER_CONFIG
from paceline.services.plan.models import RoleModel
from paceline.services.plan.plan import Plan
from paceline.services.plan.pretrained import Pretrained, fetch
from paceline.services.plan.user_code import named_functions, source_digest
from paceline.services.run.export.written import read_export
from paceline.services.run.files import read_lines, replace_text
from paceline.services.run.folder import RunFolder
from paceline.services.run.manifest import Position, job_settings, manifest_at, with_settings
from paceline.workers.hf.files import ADAPTER_WEIGHTS, model_folder, weight_files
from paceline.workers.hf.stored_tensors import Stored, first_rows

_OTHER_TOKENS = (
    "An earlier release saved this run. This one gives some chat rows other tokens, and reads some tables "
    "differently, so rows may differ though their files do not"
)
_NEW_READING = "this release's way of reading and tokenizing data.train, whose files are unchanged"
_FINGERPRINT_ROWS = 4
_FINGERPRINT_ORDER = (
    *("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"),
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "norm", "lm_head"),
)
_EXPORTED = (
    *("README.md", "config.json", "generation_config.json", "*processor_config.json", "adapter_config.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", ADAPTER_WEIGHTS),
    *("model.safetensors", "model-[0-9][0-9][0-9][0-9][0-9].safetensors", "model.safetensors.index.json"),
)


def saved_job_text(folder: RunFolder) -> bytes | None:
    return path.read_bytes() if (path := folder.format_1_job()) else None


def with_saved_job(
    saved: CheckpointManifest, read_job: Callable[[], bytes | None], now: JobSpec
) -> CheckpointManifest:
    """Adds the settings that it was saved with, and those among them whose defaults have changed since."""
    if saved.format_version != 1 or (text := read_job()) is None:
        return saved
    job = JobSpec.model_validate(yaml.safe_load(text))
    kept: dict[str, Any] = {"data.chat": job.data.chat}
    if job.algorithm.name in ("gspo", "cispo", "dapo"):
        kept["algorithm.epochs"], kept["algorithm.minibatches"] = job.algorithm.passes
    if job.is_rewarded:
        kept["scoring.on_failure"] = "skip"
    if saved.adapter and job.lora and job.lora.dropout is None and job.algorithm.is_online:
        # It was the starting adapter's. That may have moved with the job.
        name = (now.lora and now.lora.adapter) or saved.adapter.name
        adapter = saved.adapter if name == saved.adapter.name else ModelSource(name=name)
        config = fetch("adapter", adapter, ADAPTER_CONFIG, with_weights=False) / ADAPTER_CONFIG
        if dropout := json.loads(config.read_bytes()).get("lora_dropout"):
            kept["lora.dropout"] = dropout
    settings = job_settings(with_settings(job, kept))
    layout_keys = job.layout_keys() | {"device": job.device, "placement": job.placement}
    known = {"job": settings, "history": History(kept_defaults=kept), "layout_keys": layout_keys}
    return saved.model_copy(update=known)


def upgraded(saved: CheckpointManifest, folder: RunFolder, plan: Plan) -> CheckpointManifest:
    """Returns the manifest that today's release would have written, as far as that can be known."""
    if saved.format_version != 1:
        return saved
    now = manifest_at(Position(saved.step, saved.prompts_taken), plan)
    saved = with_models(with_saved_job(saved, lambda: saved_job_text(folder), plan.job), plan)
    job = JobSpec.model_validate(saved.job) if saved.job else plan.job
    passes = math.ceil((job.data.epochs or 1) * len(plan.train.prompts) / job.prompts_per_step)
    old_held_out, new_held_out = (
        [Path(source.path).name for source in each.data.sources(held_out=True)] for each in (job, plan.job)
    )
    known = {
        "job": saved.job or now.job,
        "steps": max(job.steps or passes, saved.step),
        "code": _code(job, plan),
        "held_out_fingerprint": now.held_out_fingerprint if old_held_out == new_held_out else "",
    }
    old_rows, new_rows = ((each.data_fingerprint, each.answers_fingerprint) for each in (saved, now))
    if old_rows != new_rows and saved.job and _has_same_inputs(job, folder, plan):
        known |= {"data_fingerprint": now.data_fingerprint, "answers_fingerprint": now.answers_fingerprint}
        if saved.step < plan.steps:
            change = Change(step=saved.step + 1, effect="training", message=_NEW_READING)
            known["history"] = saved.history.model_copy(update={"changes": [change]})
    return saved.model_copy(update=known)


def _has_same_inputs(saved: JobSpec, folder: RunFolder, plan: Plan) -> bool:
    """Tells whether the job reads the same files in the same way, and none is newer than the run."""
    job, first = plan.job, next(read_lines(folder.events, Event), None)
    old, new = (
        (each.model, each.chat_template, each.data.model_dump(exclude={"eval", "epochs"}))
        for each in (saved, job)
    )
    if old != new or first is None:
        return False
    paths = [Path(source.path) for source in job.data.sources() if not source.path.startswith(BUILTIN_DATA)]
    if not all(path.exists() for path in paths):  # Nothing shows what a glob or a Hub dataset held.
        return False
    paths += [inner for path in paths for inner in path.rglob("*")]
    if job.chat_template:
        paths.append(Path(job.chat_template))
    if Path(job.model).is_absolute():
        paths += [plan.model.folder / name for name in plan.model.source.files]
    return all(path.stat().st_mtime <= first[0].time.timestamp() for path in paths)


def with_models(saved: CheckpointManifest, plan: Plan) -> CheckpointManifest:
    """Gives today's fingerprints to the models whose old ones match."""
    if saved.format_version != 1:
        return saved
    policy = _renewed(saved.policy, plan.model_of("trainer"))
    others = {
        role: _renewed(saved.others[role], new) for role, new in plan.others.items() if role in saved.others
    }
    return saved.model_copy(
        update={
            "model_fingerprint": policy.fingerprint,
            "adapter_fingerprint": policy.adapter_fingerprint,
            "others": saved.others | others,
        }
    )


def policy_of(saved: CheckpointManifest, model: RoleModel) -> PinnedModel:
    """Returns the checkpoint's policy in a form that compares with `model`."""
    return _renewed(saved.policy, model) if saved.format_version == 1 else saved.policy


def _renewed(old: PinnedModel, model: RoleModel) -> PinnedModel:
    """Gives today's fingerprints to a model whose old ones match."""
    new, changes = model.pinned(), dict[str, Any]()
    if new.fingerprint and old.fingerprint == model_fingerprint(model.pretrained):
        changes["fingerprint"] = new.fingerprint
    if model.lora and old.adapter_fingerprint == lora_fingerprint(model.lora):
        changes["adapter_fingerprint"] = new.adapter_fingerprint
    return old.model_copy(update=changes)


def upgrade_folder(folder: RunFolder, checkpoint_format: int) -> None:
    """Writes what format 1 lacked, before a job resumes from a checkpoint of the given format."""
    if checkpoint_format == 1 and (text := saved_job_text(folder)):
        # It is dumped anew, as format 1 stored secrets in clear.
        replace_text(folder.saved_job, dump_job(JobSpec.model_validate(yaml.safe_load(text))))
    if not folder.export_record.exists() and (record := _infer_export(folder)):
        replace_text(folder.export_record, record.model_dump_json(indent=2))


def export_of(folder: RunFolder) -> ExportRecord | None:
    """Format 1 kept no record of its export, and a copy that was made without hidden files has none."""
    return read_export(folder) or _infer_export(folder)


def has_old_reward(record: EvalRecord) -> bool:
    """Format 1 counted no failures. Its held-out mean left them out, and kept rows that were trained on."""
    return record.reward_mean is not None and record.failed is None


def note_on_rows(saved: CheckpointManifest, now: CheckpointManifest) -> str:
    """Explains to a user why unchanged files may count as other rows."""
    old, new = ((each.data_fingerprint, each.answers_fingerprint) for each in (saved, now))
    return f"{_OTHER_TOKENS}. " if saved.format_version == 1 and old != new else ""


def _infer_export(folder: RunFolder) -> ExportRecord | None:
    """The export's files are known by their names, and its step by the job's last success."""
    steps = [event.step for event, _ in read_lines(folder.events, Event) if event.kind == "succeeded"]
    if not steps or not folder.model.exists():
        return None
    needed = [folder.model / "config.json", *weight_files(folder.model)]
    if (folder.adapter / ADAPTER_CONFIG).exists():
        needed.append(folder.adapter / ADAPTER_WEIGHTS)
    found = (
        path
        for root in (folder.model, folder.adapter)
        for pattern in _EXPORTED
        for path in root.glob(pattern)
    )
    sizes = dict.fromkeys(needed, 0) | {path: path.stat().st_size for path in found if path.is_file()}
    return ExportRecord(
        step=steps[-1], file_sizes={str(path.relative_to(folder.path)): size for path, size in sizes.items()}
    )


def model_fingerprint(model: Pretrained) -> str:
    shape = model.shape
    rows = first_rows(model.folder, {part.name for part in model.stored}, _FINGERPRINT_ROWS)

    def place(part: Stored) -> tuple:
        layer = next(iter(re.findall(r"\.(\d+)\.", part.tensor)), None)
        module = part.tensor.rpartition(".")[0].rpartition(".")[2]
        kind = _FINGERPRINT_ORDER.index(module) if module in _FINGERPRINT_ORDER else -1
        section = -1 if part.tensor == shape.embedding else int(layer) if layer else shape.layers
        return section, kind, part.name.endswith("bias"), part.name

    digests = (hashlib.sha256(rows.get(part.name, b"")).digest() for part in sorted(model.stored, key=place))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def lora_fingerprint(lora: LoraSetup) -> str:
    digest = hashlib.sha256(
        lora.model_dump_json(include={"rank", "alpha", "rslora", "targets", "train_in_full"}).encode()
    )
    if lora.adapter:
        with (model_folder(lora.adapter) / ADAPTER_WEIGHTS).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _code(saved: JobSpec, plan: Plan) -> dict[str, str]:
    """Only a file that the job now takes from another place can be compared, and only if both still exist."""
    digests = {str(path): source_digest(source) for path, source in plan.code.sources.items()}
    former = {(path := Path(name.rpartition(":")[0])).name: path for name in named_functions(saved)}
    for path in plan.code.sources:
        if (old := former.get(path.name)) and old not in plan.code.sources and old.is_file():
            digests[str(path)] = source_digest(old.read_bytes())
    return digests
