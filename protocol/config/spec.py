"""The base of every section of a job file."""

import json
import re
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from paceline.protocol.errors import suggestion

Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,99})")
_DECIMAL = re.compile(r"[-+]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
# What verl and TRL call some of our keys.
_OUR_NAMES = {
    "learning_rate": "optimizer.lr",
    "max_steps": "steps",
    "total_training_steps": "steps",
    "num_train_epochs": "data.epochs",
    "total_epochs": "data.epochs",
    "num_iterations": "algorithm.epochs",
    "ppo_epochs": "algorithm.epochs",
    "num_generations": "algorithm.group_size",
    "n": "algorithm.group_size",
    "train_batch_size": "prompts_per_step",
    "max_completion_length": "rollout.max_new_tokens",
    "max_response_length": "rollout.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "output_dir": "output",
    "override_config": "model_overrides",
    "hf_overrides": "model_overrides",
    "system_prompt": "data.system",
    "shuffle_dataset": "data.shuffle",
    "engine_kwargs": "rollout.vllm",
}


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | dict) else given


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return value if value is None else str(value)


# A job file's scalars are read as text, so only with options as text does a stored job equal the one given.
Options = Annotated[dict[str, Any], AfterValidator(_as_text)]


def guessed(text: Any) -> Any:
    """Gives the text of `Options` the type that it looks like."""
    if isinstance(text, dict):
        return {key: guessed(item) for key, item in text.items()}
    if isinstance(text, list):
        return [guessed(item) for item in text]
    if text is None:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in _OUR_NAMES:
            return f"unknown key '{key}'; did you mean '{_OUR_NAMES[key]}'?"
        for name, field in cls.model_fields.items():
            kinds = (field.annotation, *get_args(field.annotation))
            if any(key in getattr(kind, "model_fields", ()) for kind in kinds):
                return f"unknown key '{key}'; did you mean '{name}.{key}'?"
        return f"unknown key '{key}'; {suggestion(key, cls.model_fields)}"

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if unknown := [cls.explain_unknown(str(key)) for key in given if key not in cls.model_fields]:
            raise ValueError("; ".join(unknown[:5]))
        for key, value in given.items():
            # pydantic would read JSON's `true` as 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation not in (bool, bool | None):
                raise ValueError(f"'{key}' cannot be true or false")
        return given
