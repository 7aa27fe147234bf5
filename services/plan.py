"""All that can be known of a job without a cluster. Whatever is wrong with it fails here, as `BadInput`."""

import math
from dataclasses import dataclass
from itertools import islice

from protocol.errors import BadInput
from protocol.job import JobSpec
from protocol.messages import LoraSetup, ModelSource, Row
from services.data.prompts import PromptSet, encode_prompts
from services.data.rows import read_rows
from services.feasibility import check_layouts
from services.lora import resolve_lora
from services.pretrained import Pretrained, open_pretrained
from workers.rewards.builtin import final_number, numeric
from workers.rewards.scorer import Scorer

_PROBE_TEXT = "The river rose in spring, and by May it had covered 12 of the 30 fields along the old road."


@dataclass(frozen=True)
class Plan:
    job: JobSpec
    model: Pretrained
    train: PromptSet
    held_out: PromptSet
    steps: int
    warnings: list[str]
    lora: LoraSetup | None = None

    @property
    def longest_prompt(self) -> int:
        return max(self.train.longest, self.held_out.longest)

    @property
    def longest_trained(self) -> int:
        """The most places that one sample can take in a row."""
        return max(self.train.longest + self.job.rollout.max_new_tokens - 1, len(self.probe_ids))

    @property
    def probe_ids(self) -> list[int]:
        """Ordinary text, on which bfloat16 noise is least. It is no longer than a sample can be."""
        ids = self.model.tokenizer(_PROBE_TEXT)["input_ids"]
        return ids[: max(2, min(self.train.longest + self.job.rollout.max_new_tokens - 1, 32))]


def make_plan(
    job: JobSpec,
    revision: str | None = None,
    adapter_revision: str | None = None,
    *,
    with_weights: bool = True,
) -> Plan:
    """The cheap checks come first. A plan without weights can be described, but not run."""
    scorer = Scorer(job.reward)
    train_rows = list(read_rows(job.data.train))
    held_out_rows = list(islice(read_rows(job.data.eval), job.eval.prompts))
    warnings = _check_rewards(scorer, train_rows + held_out_rows)

    model = open_pretrained(ModelSource(name=job.model, revision=revision), with_weights=with_weights)
    check_layouts(job, model.shape)
    lora = resolve_lora(job.lora, model.shape, adapter_revision) if job.lora else None
    limit = _prompt_limit(job, model.shape.context)
    train = encode_prompts(train_rows, model.tokenizer, job.data, limit)
    held_out = encode_prompts(held_out_rows, model.tokenizer, job.data, limit)
    steps = job.steps or math.ceil(len(train.prompts) / job.prompts_per_step)
    warnings += _data_warnings(job, train, held_out, limit)
    plan = Plan(job, model, train, held_out, steps, warnings, lora)
    _check_sizes(plan)
    return plan


def _check_rewards(scorer: Scorer, rows: list[tuple[str, Row]]) -> list[str]:
    for function in scorer.functions:
        for where, row in rows:
            function.check_row(row, where)
    if not any(function.function is numeric for function in scorer.functions):
        return []
    unusable = [where for where, row in rows if final_number(row.answer or "") is None]
    if len(unusable) == len(rows):
        raise BadInput(f"{unusable[0]}: no answer holds a number, so the 'numeric' reward would always be 0")
    return [
        f"{len(unusable):,} answers hold no number and always score 0, first at {w}" for w in unusable[:1]
    ]


def _prompt_limit(job: JobSpec, context: int) -> int:
    wanted, new_tokens = job.data.max_prompt_tokens, job.rollout.max_new_tokens
    if (wanted or 1) + new_tokens > context:
        prompt = f"data.max_prompt_tokens: {wanted}" if wanted else "a prompt"
        raise BadInput(
            f"rollout.max_new_tokens: {new_tokens} and {prompt} exceed the model's context of {context}"
        )
    return wanted or context - new_tokens


def _data_warnings(job: JobSpec, train: PromptSet, held_out: PromptSet, limit: int) -> list[str]:
    warnings = [
        f"dropped {prompts.dropped:,} rows of data.{name} with prompts over {limit:,} tokens"
        for name, prompts in (("train", train), ("eval", held_out))
        if prompts.dropped
    ]
    if len(train.prompts) < job.prompts_per_step:
        warnings.append(
            f"data.train has {len(train.prompts)} rows, fewer than prompts_per_step: {job.prompts_per_step}; "
            "each step wraps around and repeats rows"
        )
    trained = {prompt.ids.tobytes() for prompt in train.prompts} if held_out.prompts else set()
    if leaked := sum(prompt.ids.tobytes() in trained for prompt in held_out.prompts):
        warnings.append(
            f"{leaked:,} of the {len(held_out.prompts):,} prompts of data.eval are in data.train too"
        )
    return warnings


def _check_sizes(plan: Plan) -> None:
    job = plan.job
    for role, engine in (("trainer", job.trainer), ("reference", job.reference)):
        if engine.token_budget is not None and engine.token_budget < plan.longest_trained:
            raise BadInput(
                f"{role}.token_budget: {engine.token_budget} cannot hold the longest sample, "
                f"which may take {plan.longest_trained} tokens"
            )
    steps = {
        "optimizer.warmup_steps": job.optimizer.warmup_steps,
        "trainer.profile_step": job.trainer.profile_step,
    }
    for key, step in steps.items():
        if (step or 0) > plan.steps:
            raise BadInput(f"{key}: {step} exceeds the job's {plan.steps} steps")
