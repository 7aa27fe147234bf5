"""An export's files other than its weights: the settings, the tokenizer and the model card."""

import copy
import fnmatch
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from paceline.protocol.config.engines import Precision
from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import ExportRequest, LoraSetup, ModelSource
from paceline.protocol.records import Change, EvalRecord, History, Parent
from paceline.protocol.redaction import redact
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.plan.lora import ADAPTER_CONFIG, peft_config
from paceline.services.plan.models import TITLES, classifier_class
from paceline.services.plan.plan import Plan
from paceline.services.plan.pretrained import Pretrained
from paceline.services.run import format_1
from paceline.services.run.export.written import replacing_export
from paceline.services.run.files import read_records
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import RunLogger
from paceline.services.run.manifest import read_history
from paceline.workers.hf.files import KEPT_EXPORT, model_folder
from paceline.workers.hf.quantization import without_scheme

_STARTING_ADAPTER = "Starting adapter"


class Trained(NamedTuple):
    """An export says this much of its run. It comes from a job's plan, or from a checkpoint."""

    job: JobSpec
    model: Pretrained
    chat: ChatFormat
    multimodal: MultimodalProcessor | None
    lora: LoraSetup | None
    others: Mapping[Any, ModelSource]  # by role
    steps: int
    rows: int | None
    history: History

    @classmethod
    def of(cls, plan: Plan) -> Self:
        others = {role: other.pretrained.source for role, other in plan.others.items()}
        rows, history = len(plan.train.prompts), read_history(RunFolder.of(plan.job))
        return cls(
            plan.job, plan.model, plan.chat, plan.multimodal, plan.lora, others, plan.steps, rows, history
        )


@contextmanager
def exporting(plan: Plan, precision: Precision, logger: RunLogger) -> Iterator[ExportRequest]:
    """The trainer carries out the request within the block."""
    folder, trained = logger.folder, Trained.of(plan)
    with replacing_export(folder, plan.steps) as (staging, kept):
        write_model_settings(trained, precision, folder, model := staging / folder.model.name)
        adapter = staging / folder.adapter.name if plan.lora else None
        if adapter:
            write_adapter_settings(trained, adapter)
        yield ExportRequest(folder=model, precision=precision, adapter_folder=adapter)
    if kept:
        logger.event("info", "kept_export", f"the earlier export is now in {' and '.join(map(str, kept))}")


def write_model_settings(trained: Trained, precision: Precision, run: RunFolder, folder: Path) -> None:
    folder.mkdir()
    _write_settings(trained, precision, folder)
    evaluations = [record for record in read_records(run.evals, EvalRecord) if record.step <= trained.steps]
    card = _model_card(trained, precision, evaluations, run.parent())
    (folder / "README.md").write_text(redact(card), encoding="utf-8")


def write_adapter_settings(trained: Trained, folder: Path) -> None:
    assert trained.lora is not None
    folder.mkdir()
    config = peft_config(trained.lora, trained.model.shape, trained.model.source)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _write_settings(trained: Trained, precision: Precision, folder: Path) -> None:
    config = without_scheme(json.loads(trained.model.settings["config.json"]))
    config |= {key: precision for key in ("dtype", "torch_dtype") if key in config or key == "dtype"}
    tokenizer = trained.model.tokenizer
    if trained.model.shape.scalar_head:
        tokenizer = copy.deepcopy(tokenizer)
        config |= _classifier_settings(trained.model)
        tokenizer.pad_token_id = config["pad_token_id"]
        if config.get("text_config"):  # A multimodal classifier reads it there.
            config["text_config"]["pad_token_id"] = config["pad_token_id"]
    else:
        generation = trained.chat.generation_config(trained.model.settings.get("generation_config.json"))
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tokenizer.save_pretrained(folder)
    if trained.multimodal:  # It has the job's `max_pixels`, so inference scales images as training did.
        trained.multimodal.processor.save_pretrained(folder)
    else:
        for name in fnmatch.filter(trained.model.settings, "*processor_config.json"):
            (folder / name).write_bytes(trained.model.settings[name])


def _classifier_settings(model: Pretrained) -> dict[str, object]:
    """transformers scores at the last token that is no padding, so padding must never end a text."""
    tokenizer, classifier = model.tokenizer, classifier_class(model)
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    return {
        "architectures": [classifier] if classifier else None,
        "id2label": {"0": "reward"},
        "label2id": {"reward": 0},
        "pad_token_id": next((i for i in candidates if i is not None and i not in model.stop_ids), None),
    }


def _model_card(
    trained: Trained, precision: Precision, evaluations: list[EvalRecord], parent: Parent | None
) -> str:
    """People publish this folder, so it names files without their paths."""
    job, source = trained.job, trained.model.source
    header: dict[str, object] = {"library_name": "transformers", "tags": ["paceline", job.algorithm.name]}
    if source.revision:
        header["base_model"] = source.name
    settings = job.algorithm.model_dump(exclude={"name", "teacher"})
    settings |= {key: Path(name).name for key, name in job.algorithm.files().items()}
    facts = {
        "Base model": _public_name(source),
        "Algorithm": job.algorithm.name,
        "Its settings": ", ".join(f"{key} {value}" for key, value in settings.items() if value is not None),
        "Steps": f"{trained.steps}, of {job.prompts_per_step} prompts each",
        "Peak learning rate": job.optimizer.lr,
        "Training rows": f"{trained.rows:,}" if trained.rows else "",
        "Reward": ", ".join(f"{_last_names(reward.name)} x {reward.weight:g}" for reward in job.reward),
        "Weights": precision,
    }
    if parent:
        facts["Forked from"] = f"{parent.name}, at step {parent.step}"
    if environment := job.rollout.environment:
        facts["Environment"] = Path(environment).name
    if job.rollout.agent:
        facts["Agent"] = job.rollout.agent.name
    if job.rollout.tools:
        facts["Tools"] = ", ".join(Path(tool).name for tool in job.rollout.tools)
    facts |= {TITLES[role].capitalize(): _public_name(other) for role, other in trained.others.items()}
    if lora := trained.lora:
        facts["LoRA"] = f"rank {lora.rank} on {len(lora.targets)} linear modules, merged in"
        if lora.train_in_full:
            facts["Trained in full"] = ", ".join(lora.train_in_full)
        if lora.adapter:
            facts[_STARTING_ADAPTER] = _public_name(lora.adapter)
    evaluations = [record for record in evaluations if not format_1.has_old_reward(record)]
    for record in evaluations[:1] + evaluations[1:][-1:]:
        rows = "Held-out" if record.held_out else "Training-set"
        sampling = (
            f"{record.samples} at temperature {record.temperature:g}" if record.temperature else "greedy"
        )
        if record.reward_mean is not None:
            facts[f"{rows} reward at step {record.step}"] = (
                f"{record.reward_mean:.3f} ({sampling}, {record.prompts} prompts)"
            )
        for name, figure in (("loss", record.loss), ("accuracy", record.metrics.get("accuracy"))):
            if figure is not None:
                facts[f"{rows} {name} at step {record.step}"] = f"{figure:.3f} ({record.prompts} rows)"
    lines = "".join(f"- {name}: {value}\n" for name, value in facts.items() if value != "")
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {job.name}\n\nTrained with Paceline.\n\n{lines}"
        + _card_history(trained.history.changes, trained.steps)
    )


def _card_history(changes: list[Change], steps: int) -> str:
    lines = [
        f"- From step {change.step}: {change.summary or change.message}\n"
        for change in changes
        if change.effect != "operation" and change.step <= steps
    ]
    if not lines:
        return ""
    return (
        f"\n## Changes during the run\n\nThe settings above are those of the last step.\n\n{''.join(lines)}"
    )


def has_merged(folder: Path, adapter: ModelSource) -> bool:
    """Says whether an export holds this starting adapter. Its card is the one record that a copy keeps."""
    # A card names a local adapter by its folder alone, a name that a later one for this export may share.
    base = json.loads((model_folder(adapter) / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    if base and Path(base).resolve() == folder.resolve():
        return False
    card = folder / "README.md"
    fact = f"- {_STARTING_ADAPTER}: {_public_name(adapter)}"
    return card.is_file() and fact.encode() in card.read_bytes().splitlines()


def _public_name(source: ModelSource) -> str:
    return f"{source.name} at {source.revision[:12]}" if source.revision else _last_names(source.name)


def _last_names(name: str) -> str:
    """Every export's folder is called `model`, so its run's is given too."""
    path = Path(name)
    return (
        f"{path.parent.name}/{path.name}"
        if re.fullmatch(f"(model|adapter)({KEPT_EXPORT})?", path.name)
        else path.name
    )
