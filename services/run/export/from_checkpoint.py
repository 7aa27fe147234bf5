"""`paceline export`: a model folder or an adapter from a kept checkpoint, without a cluster or any rows."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch

from paceline.protocol.config.engines import Precision
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ModelSource
from paceline.protocol.records import CheckpointManifest
from paceline.services.plan.models import RoleModel
from paceline.services.plan.plan import lora_setup, open_chat
from paceline.services.plan.pretrained import open_pretrained
from paceline.services.plan.vision import open_processor
from paceline.services.run import format_1
from paceline.services.run.changes import changed_files, differs
from paceline.services.run.checkpoints import verified
from paceline.services.run.export.contents import Trained, write_adapter_settings, write_model_settings
from paceline.services.run.folder import RunFolder
from paceline.services.run.manifest import digest_of, with_settings
from paceline.services.run.pins import saved_at
from paceline.workers.engine.state.saved_weights import SavedWeights
from paceline.workers.engine.state.storage import write_file, write_safetensors
from paceline.workers.hf.files import ADAPTER_WEIGHTS, model_folder
from paceline.workers.hf.stored_tensors import unused_parts
from paceline.workers.runtime.checkpoint_files import MOMENTS
from paceline.workers.runtime.flushing import flush_folder


def export_checkpoint(
    run: RunFolder,
    checkpoint: Path,
    out: Path,
    *,
    adapter: bool,
    precision: Precision | None,
    warn: Callable[[str], None],
) -> None:
    """`out` appears only once it is whole. The run may be under way, and is only read."""
    now = load_job(run.job)
    saved = saved_at(checkpoint, now)
    job = JobSpec.model_validate(saved.job) if saved.job else now
    if adapter and job.lora is None:
        raise BadInput(f"--adapter: {run.path} was trained without LoRA, so it has only a whole model")
    trained = _opened(saved, job, now, warn)
    computed_in = _computed_in(saved, job)
    if precision is None:
        wanted = job.checkpoint.export_precision
        precision = computed_in if wanted == "auto" else wanted
    model = trained.model
    out.parent.mkdir(parents=True, exist_ok=True)
    # It is not hidden, so that the gigabytes that a killed export leaves are seen.
    with tempfile.TemporaryDirectory(dir=out.parent, prefix="unfinished-export-") as scratch:
        folder = Path(scratch, "export")
        with _verifying(checkpoint, saved):
            weights = SavedWeights(
                checkpoint / "trainer", model.shape, model.stored, trained.lora, getattr(torch, computed_in)
            )
            if adapter:
                write_adapter_settings(trained, folder)
                write_file(weights.adapter(), folder / ADAPTER_WEIGHTS)
            else:
                write_model_settings(trained, precision, run, folder)
                others = unused_parts(model.source, model.config)
                write_safetensors(chain(weights.merged(getattr(torch, precision)), others), folder)
        flush_folder(folder)
        folder.rename(out)


@contextmanager
def _verifying(checkpoint: Path, saved: CheckpointManifest) -> Iterator[None]:
    """The weights' files are hashed while the block reads them. Damage explains its failure, so it wins."""
    unread = [name for name in saved.file_sizes if not name.startswith("trainer/") or MOMENTS in name]
    with ThreadPoolExecutor(1) as thread:
        hashing = thread.submit(verified, checkpoint, unread)
        try:
            yield
        finally:
            hashing.result()


def _opened(saved: CheckpointManifest, job: JobSpec, now: JobSpec, warn: Callable[[str], None]) -> Trained:
    """`job` saved the checkpoint. A file that has moved since is looked for where `now` names it."""
    model = open_pretrained(_found(saved.model, now.model), scalar_head=job.algorithm.trains_scalar_head)
    if saved.adapter:
        start = _found(saved.adapter, now.lora.adapter if now.lora else None)
        job = with_settings(job, {"lora.adapter": start.name})
    if job.chat_template:
        job = job.model_copy(update={"chat_template": _place(job.chat_template, now.chat_template)})
    policy = RoleModel(model, lora_setup(job, model, saved.adapter.revision if saved.adapter else None))
    pinned = format_1.policy_of(saved, policy)
    if differs(pinned, policy.pinned()):
        what = f"{model.source.name} or its starting adapter" if saved.adapter else model.source.name
        raise BadInput(f"{what} has another config or other weights than the run began with; put those back")
    if files := changed_files(pinned, policy.pinned()):
        warn(
            f"the model's {', '.join(files)} changed after step {saved.step}, and the export has the new text"
        )
    multimodal = open_processor(job, model)
    chat = open_chat(job, model, multimodal)
    if saved.template_fingerprint not in (None, digest_of(model.tokenizer.chat_template)):
        raise BadInput(
            f"{job.chat_template} is not the chat template that step {saved.step} was trained with"
        )
    others = {role: other.source for role, other in saved.others.items()}
    return Trained(job, model, chat, multimodal, policy.lora, others, saved.step, saved.rows, saved.history)


def _place(saved: str, now: str | None) -> str:
    return now if now and not Path(saved).exists() else saved


def _found(source: ModelSource, now: str | None) -> ModelSource:
    if not Path(source.name).is_absolute():
        return source
    # Another run's export may have moved aside, as that run went on.
    folder = model_folder(source.model_copy(update={"name": _place(source.name, now)}))
    return source.model_copy(update={"name": str(folder)})


def _computed_in(saved: CheckpointManifest, job: JobSpec) -> Precision:
    """Where an older checkpoint leaves it open, float32 loses nothing."""
    if saved.history.precision:
        return saved.history.precision
    if job.precision != "auto":
        return job.precision
    return "bfloat16" if job.device == "cuda" else "float32"
