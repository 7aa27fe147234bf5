"""A reward is called in our way, verl's or TRL's. A function's parameters say which it expects."""

import math
import pickle
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from paceline.protocol.config.rewards import DEFAULT_FUNCTION
from paceline.protocol.errors import BadInput
from paceline.workers.rewards.calls import Context, Outcome, RewardGroup, Sample, Unparsed
from paceline.workers.rewards.signature import Signature

Fields = dict[str, Any]
Invoke = Callable[[Fields], Awaitable[Any]]
_VERL_FIELDS = ("data_source", "solution_str", "ground_truth", "extra_info")


class Convention:
    title: str
    takes_group = False
    fills_gaps = False  # A column that only some rows have is None in the others.
    reserved: tuple[str, ...]  # No option may replace these.

    def __init__(self, signature: Signature, context: Context) -> None:
        self._signature, self._context = signature, context

    def fields(self, group: RewardGroup, sample: Sample) -> Fields:
        """Returns all that is on offer for one sample."""
        raise NotImplementedError

    async def score(self, invoke: Invoke, group: RewardGroup) -> list[Outcome]:
        return [outcome_of(await invoke(self._wanted(group, sample))) for sample in group.samples]

    def _wanted(self, group: RewardGroup, sample: Sample) -> Fields:
        """Returns a copy, as the next call must not see what one call changes."""
        fields = self.fields(group, sample).items()
        return pickle.loads(pickle.dumps({k: v for k, v in fields if self._signature.accepts(k)}))


class OneSample(Convention):
    title = "one sample"
    reserved = ("completion", "completion_ids", "truncated", "turns", "prompt")

    def fields(self, group: RewardGroup, sample: Sample) -> Fields:
        fields = _columns(group) | {"prompt": group.prompt}
        if sample.turns is not None or ("turns" in self._signature.named and fields.get("turns") is None):
            fields["turns"] = sample.as_turns()
        if "_turns" in self._signature.named:  # for built-in rewards, which no column may mislead
            fields["_turns"] = sample.as_turns()
        if "_answer_part" in self._signature.named:
            fields["_answer_part"] = sample.answer_part
        return fields | {
            "completion": sample.completion,
            "completion_ids": sample.completion_ids,
            "truncated": sample.truncated,
        }


class Verl(Convention):
    title = "verl"
    reserved: tuple[str, ...] = _VERL_FIELDS

    def fields(self, group: RewardGroup, sample: Sample) -> Fields:
        given = group.columns.get("extra_info")
        # verl counts the prompt as one turn, and tools that answer together as one.
        roles = [turn["role"] for turn in sample.as_turns()]
        turns = 1 + sum(
            role != "tool" or before != "tool" for before, role in zip(["", *roles], roles, strict=False)
        )
        added = {"num_turns": turns, "rollout_reward_scores": {}}
        return _ground_truth(group) | {
            "data_source": group.columns.get("data_source") or "",
            "solution_str": sample.completion,
            "extra_info": added | (given or {}) if isinstance(given or {}, dict) else given,
        }


class VerlBatch(Verl):
    title = "verl, batch"
    takes_group = True
    reserved = tuple(f"{name}s" for name in _VERL_FIELDS)

    def fields(self, group: RewardGroup, sample: Sample) -> Fields:
        return {f"{name}s": value for name, value in super().fields(group, sample).items()}

    async def score(self, invoke: Invoke, group: RewardGroup) -> list[Outcome]:
        lists = _as_lists([self._wanted(group, sample) for sample in group.samples])
        return [outcome_of(value) for value in _one_each(await invoke(lists), group)]


@dataclass(frozen=True)
class TrainerState:
    """This stands in for transformers' class of the same name, whose import would load torch."""

    global_step: int
    max_steps: int
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class Trl(Convention):
    title = "TRL"
    takes_group = fills_gaps = True
    reserved = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

    def fields(self, group: RewardGroup, sample: Sample) -> Fields:
        prompt, fields = group.prompt, _columns(group) | dict(group.as_written)
        if isinstance(prompt, str) and (group.chat or sample.turns is not None):
            prompt = [{"role": "user", "content": prompt}]  # as the model saw it
        if "ground_truth" in self._signature.required:
            fields = _ground_truth(group) | fields
        if self._context.has_environment:  # The instance itself stays in its episode's process.
            fields["environments"] = SimpleNamespace(**sample.attributes or {})
        fields.pop("completion", None)
        return fields | {
            "prompts": prompt,
            "completions": sample.completion if isinstance(prompt, str) else sample.as_turns(),
            "completion_ids": sample.completion_ids,
        }

    async def score(self, invoke: Invoke, group: RewardGroup) -> list[Outcome]:
        count = len(group.samples)
        metrics: dict[str, list[float]] = {}
        extras: list[Fields] = [{} for _ in range(count)]

        def log_metric(name: str, value: float) -> None:
            metrics.setdefault(name, []).append(float(value))

        def log_extra(column: str, values: list[Any]) -> None:
            for own, value in zip(extras, values, strict=False):
                own[column] = value

        state = TrainerState(group.step, self._context.steps)
        helpers = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
        arguments: Fields = {name: [None] * count for name in self._signature.required}
        arguments |= _as_lists([self._wanted(group, sample) for sample in group.samples])
        arguments |= {name: helper for name, helper in helpers.items() if self._signature.accepts(name)}
        values = map(_number, _one_each(await invoke(arguments), group))
        means = {name: fmean(logged) for name, logged in metrics.items()}
        outcomes = [Outcome(value, _numbers(means | own)) for value, own in zip(values, extras, strict=True)]
        return [  # As in TRL, the other parts are summed where one gives NaN. It still counts as a failure.
            each._replace(value=None, error="gave NaN", is_at_fault=False, applies=False)
            if math.isnan(each.value or 0)
            else each
            for each in outcomes
        ]


class OneSampleOrTrl(Trl):
    """`f(completion_ids, **others)` fits both. The first call that succeeds settles it."""

    title = "one sample or TRL"

    def __init__(self, signature: Signature, context: Context) -> None:
        super().__init__(signature, context)
        self._candidates = [OneSample(signature, context), Trl(signature, context)]

    async def score(self, invoke: Invoke, group: RewardGroup) -> list[Outcome]:
        failures = []
        for candidate in self._candidates:
            try:
                outcomes = await candidate.score(invoke, group)
            except Exception as failure:
                failures.append(failure)
            else:
                self._candidates = [candidate]
                return outcomes
        # A TypeError is what the wrong shape gives, so another error says more.
        raise next((failure for failure in failures if not isinstance(failure, TypeError)), failures[0])


def convention_of(signature: Signature, name: str) -> type[Convention]:
    by_parameter: dict[str, type[Convention]] = {
        "completion": OneSample,
        "truncated": OneSample,
        "solution_str": Verl,
        "solution_strs": VerlBatch,
        "completions": Trl,
        "prompts": Trl,
        "turns": OneSample,
        "environments": Trl,
    }
    if parameter := next((each for each in by_parameter if each in signature.named), None):
        return by_parameter[parameter]
    if "completion_ids" in signature.named:  # TRL passes more than any function names.
        return OneSampleOrTrl if signature.takes_anything and "prompt" not in signature.named else OneSample
    if signature.takes_anything and not signature.required:
        return Verl if name == DEFAULT_FUNCTION else Trl
    raise BadInput(
        f"reward '{name}' must have a parameter called 'completion', as in f(completion, answer); "
        "or 'solution_str', as in verl; or 'completions', as in TRL"
    )


def _columns(group: RewardGroup) -> Fields:
    return group.columns | ({} if group.answer is None else {"answer": group.answer})


def _ground_truth(group: RewardGroup) -> Fields:
    """Returns no field where the row has no answer."""
    for holder in (group.columns.get("reward_model"), group.columns):
        if isinstance(holder, dict) and "ground_truth" in holder:
            return {"ground_truth": holder["ground_truth"]}
    answer = group.as_written.get("answer") if group.answer is None else group.answer
    return {} if answer is None else {"ground_truth": answer}


def _as_lists(samples: list[Fields]) -> Fields:
    return {name: [fields[name] for fields in samples] for name in samples[0]}


def _one_each(returned: Any, group: RewardGroup) -> list[Any]:
    if hasattr(returned, "tolist"):  # an array or a tensor
        returned = returned.tolist()
    if isinstance(returned, str | Mapping) or not hasattr(returned, "__iter__"):
        raise TypeError(f"it returned {returned!r:.80}, not a list with one reward for each completion")
    if len(values := list(returned)) != len(group.samples):
        raise TypeError(f"it returned {len(values)} rewards for {len(group.samples)} completions")
    return values


def outcome_of(returned: Any) -> Outcome:
    if not isinstance(returned, Mapping):
        return Outcome(_number(returned), unparsed=isinstance(returned, Unparsed))
    if "score" not in returned:
        raise TypeError(f"it returned a dict without 'score': {returned!r:.80}")
    others = {key: value for key, value in returned.items() if key != "score"}
    return Outcome(_number(returned["score"]), _numbers(others))


def _number(value: Any) -> float | None:
    if value is not None and not _is_number(value):
        raise TypeError(f"it returned {value!r:.80}, not a number or None")
    return None if value is None else float(value)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str)  # numpy's strings have the method.


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in values.items():
        try:
            if _is_number(value) and math.isfinite(value):
                numbers[str(key)] = float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):  # an array, or a symbol
            continue
    return numbers
