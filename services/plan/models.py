"""The models that a job names beside its policy: a teacher, a critic's start and a reward model."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import DistillationSetup, LoraSetup, ModelSource
from paceline.protocol.records import PinnedModel
from paceline.services.plan.lora import resolve_lora
from paceline.services.plan.pretrained import Pretrained, fingerprint_of, open_pretrained

_SAMPLE_TEXT = "It's 1,080 km.\n\n  Naïve CAFÉ_x \N{CJK UNIFIED IDEOGRAPH-4E2D}"
TITLES: dict[str, str] = {"reference": "teacher", "critic": "critic", "reward_model": "reward model"}


@dataclass(frozen=True)
class RoleModel:
    pretrained: Pretrained
    lora: LoraSetup | None = None

    def pinned(self) -> PinnedModel:
        return PinnedModel(
            source=self.pretrained.source,
            fingerprint=self.pretrained.fingerprint,
            adapter=self.lora and self.lora.adapter,
            adapter_fingerprint=self.lora and _lora_fingerprint(self.lora),
        )


def _lora_fingerprint(lora: LoraSetup) -> str:
    """Covers all that a checkpoint's tensors depend on."""
    structure = lora.model_dump_json(include={"rank", "alpha", "rslora", "targets", "train_in_full"})
    start = fingerprint_of(lora.adapter) if lora.adapter else ""
    return hashlib.sha256(f"{structure}{start}".encode()).hexdigest()


def open_others(
    job: JobSpec, policy: Pretrained, pins: Mapping[str, PinnedModel], *, with_weights: bool
) -> dict[EngineRole, RoleModel]:
    """`pins` are a checkpoint's. They hold while the job names the same models."""

    def opened(role: EngineRole, name: str) -> Pretrained:
        known = [pins[role].source] if role in pins else [policy.source]
        source = next((source for source in known if source.name == name), ModelSource(name=name))
        try:
            model = open_pretrained(source, with_weights=with_weights, scalar_head=role != "reference")
        except BadInput as error:
            raise BadInput(f"the {TITLES[role]}: {error}") from None
        if role != "reward_model":  # That one reads text.
            _require_same_tokenizer(model, policy, TITLES[role])
        return model

    others: dict[EngineRole, RoleModel] = {}
    if job.teacher:
        others["reference"] = RoleModel(opened("reference", job.teacher))
    if job.has_critic:
        critic, lora = opened("critic", job.critic.model or job.model), job.critic.lora
        adapter = pins["critic"].adapter if "critic" in pins else None
        revision = adapter.revision if adapter and lora and adapter.name == lora.adapter else None
        try:
            others["critic"] = RoleModel(critic, resolve_lora(lora, critic.shape, revision) if lora else None)
        except BadInput as error:
            raise BadInput(f"the critic: {error}") from None
    if job.model_reward:
        others["reward_model"] = RoleModel(reward_model := opened("reward_model", job.model_reward.name))
        if reward_model.has_new_head:
            raise BadInput(
                f"reward: '{reward_model.source.name}' has no trained score head; "
                "name a sequence classifier with one label, such as a reward_model job exports"
            )
    return others


def classifier_class(model: Pretrained) -> str | None:
    """Names transformers' sequence classifier for the architecture. Many have none."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model.shape.architecture)


def distillation_setup(job: JobSpec, student: Pretrained, teacher: Pretrained) -> DistillationSetup:
    """Heads may differ in padding, which stands for no token."""
    vocabulary = min(student.shape.vocabulary, teacher.shape.vocabulary)
    distillation = DistillationSetup(
        vocabulary=vocabulary, **job.algorithm.model_dump(include={"temperature", "top_k"})
    )
    if (distillation.top_k or 0) >= vocabulary:
        raise BadInput(
            f"algorithm.top_k: {distillation.top_k} is all of {vocabulary:,} tokens; leave it unset"
        )
    return distillation


def _require_same_tokenizer(model: Pretrained, policy: Pretrained, title: str) -> None:
    theirs, ours = model.tokenizer.get_vocab(), policy.tokenizer.get_vocab()
    problem = None
    if differing := theirs.items() ^ ours.items():
        token, _ = min(differing, key=lambda entry: entry[::-1])
        problem = f"{token!r:.40} is id {theirs.get(token, 'none')} there, and {ours.get(token, 'none')} here"
    elif model.tokenizer.tokenize(_SAMPLE_TEXT) != policy.tokenizer.tokenize(_SAMPLE_TEXT):
        problem = "it cuts the same text into other tokens"
    if problem:
        raise BadInput(f"the {title} '{model.source.name}' needs the tokenizer of 'model', but {problem}")
