"""What a checkpoint records of the job that saved it."""

import json
from typing import Any, NamedTuple, Self

import xxhash

from paceline.protocol.config.engines import Precision
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.secret_options import without_secrets
from paceline.protocol.records import CheckpointManifest, History
from paceline.services.data.large_sets import LargePromptSet
from paceline.services.data.prompt_set import PromptSet
from paceline.services.plan.plan import Plan
from paceline.services.run.files import read_record, replace_text
from paceline.services.run.folder import RunFolder


class Position(NamedTuple):
    step: int = 0
    prompts_taken: int = 0

    def after_step(self, prompts: int) -> Self:
        return self._replace(step=self.step + 1, prompts_taken=self.prompts_taken + prompts)


def manifest_at(position: Position, plan: Plan) -> CheckpointManifest:
    policy = plan.model_of("trainer").pinned()
    return CheckpointManifest(
        step=position.step,
        prompts_taken=position.prompts_taken,
        seed=plan.job.seed,
        model=policy.source,
        model_fingerprint=policy.fingerprint,
        data_fingerprint=plan.train.fingerprints.prompts,
        answers_fingerprint=plan.train.fingerprints.answers,
        adapter=policy.adapter,
        adapter_fingerprint=policy.adapter_fingerprint,
        others={role: model.pinned() for role, model in plan.others.items()},
        job=job_settings(plan.job),
        steps=plan.steps,
        rows=len(plan.train.prompts),
        media_fingerprint=_media_fingerprint(plan, plan.train),
        held_out_fingerprint=digest_of(plan.held_out.fingerprints) + _media_fingerprint(plan, plan.held_out),
        template_fingerprint=digest_of(plan.model.tokenizer.chat_template)
        if plan.job.chat_template
        else None,
        code=plan.code.digests(),
        history=read_history(RunFolder.of(plan.job)),
        layout_keys=plan.layout_keys,
        file_sizes={},
        file_digests={},
    )


def _media_fingerprint(plan: Plan, rows: PromptSet) -> str:
    """A large set is decoded on demand, so only the files of its seeded sample count."""
    if not plan.multimodal:
        return ""
    prompts = rows.sample if isinstance(rows, LargePromptSet) else rows.prompts
    digests = [plan.multimodal.digest(item) for prompt in prompts for item in prompt.media]
    return digest_of(digests) if digests else ""


def read_history(folder: RunFolder) -> History:
    """Returns the history as the job's latest start left it."""
    return read_record(folder.history, History) if folder.history.exists() else History()


def record_precision(folder: RunFolder, precision: Precision) -> None:
    """`auto` is settled only on a cluster, and an export from a checkpoint must know the outcome."""
    history = read_history(folder).model_copy(update={"precision": precision})
    replace_text(folder.history, history.model_dump_json(indent=2))


def job_settings(job: JobSpec) -> dict[str, Any]:
    return without_secrets(job).model_dump(mode="json")


def with_settings(job: JobSpec, settings: dict[str, Any]) -> JobSpec:
    """Each key is `section.name`."""
    for key, value in settings.items():
        section, name = key.split(".")
        job = job.model_copy(update={section: getattr(job, section).model_copy(update={name: value})})
    return job


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
