"""The `reward` and `scoring` sections of a job."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from paceline.protocol.config.spec import Options, Spec, Text

DEFAULT_FUNCTION = "compute_score"  # as in verl
OnFailure = Literal["penalize", "skip"]
Comparison = Literal["numeric", "exact", "math", "choice"]


class NoOptions(Spec):
    pass


class ChoiceOptions(Spec):
    letters: str = Field("ABCDEFGHIJ", pattern=r"^[A-Z]{2,26}$")
    """The capital letters that name a choice."""


class RegexOptions(Spec):
    pattern: Text
    """A Python regular expression, searched for in the completion."""
    compare: Comparison | None = None
    """The reward that scores the last match, or its group. Unset, any match gives 1."""

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        try:
            groups = re.compile(self.pattern).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"'pattern' is no regular expression: {error}") from None
        if self.compare and groups > 1:
            raise ValueError("'compare' reads one group of 'pattern'; write the others as (?:...)")
        return self


class LengthOptions(Spec):
    free_tokens: int = Field(0, ge=0)
    """A completion of up to this many tokens gets 0."""
    max_tokens: int | None = Field(None, ge=1)
    """One of this many gets -1. Unset, `rollout.max_new_tokens`."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_tokens and self.free_tokens >= self.max_tokens:
            raise ValueError("'free_tokens' must be below 'max_tokens'")
        return self


class JudgeOptions(Spec):
    url: Text
    """An OpenAI-compatible API, up to `/chat/completions`."""
    model: Text
    """The judge's name there."""
    key_variable: Text | None = None
    """The name of the environment variable that holds the key. Unset, none is sent."""
    rubric: str = Field("Is the response correct, and does it do what the task asks?", min_length=1)
    """What to grade."""
    max_score: int = Field(10, ge=1, le=1000)
    """The judge grades from 0 to this, which is scaled to 1."""
    temperature: float | None = Field(0.0, ge=0, le=2)
    """Null leaves it to the server."""
    retries: int = Field(3, ge=0, le=20)
    """After a timeout, a lost connection, or status 408, 429 or 5xx."""
    wait_seconds: float = Field(300, ge=0, le=1e5)
    """Retries go on for this long while the judge is overloaded or restarting."""

    # Neither of these messages repeats the value, which may hold a key.

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or re.search(r"\s", url):
            raise ValueError("write it as http://HOST:PORT/v1 or https://HOST/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("it is saved with the job, so it takes no password or query; see 'key_variable'")
        return url

    @field_validator("key_variable")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the name of an environment variable, in capitals, and never the key")
        return name


def _comparison_or_function(name: str) -> str:
    if name not in get_args(Comparison) and not name.rpartition(":")[0]:
        raise ValueError(f"input should be {', '.join(get_args(Comparison))} or file.py:function")
    return name


class BySourceOptions(Spec):
    sources: dict[str, Annotated[Text, AfterValidator(_comparison_or_function)]] = Field(default_factory=dict)
    """Further values of `data_source`, each with `numeric`, `exact`, `math`, `choice` or a function."""


BUILTIN_OPTIONS: dict[str, type[Spec]] = {
    "numeric": NoOptions,
    "exact": NoOptions,
    "math": NoOptions,
    "choice": ChoiceOptions,
    "regex": RegexOptions,
    "length": LengthOptions,
    "judge": JudgeOptions,
    "by_source": BySourceOptions,
}


class RewardSpec(Spec):
    name: Text
    """A built-in reward, `file.py:function`, `package.module:function`, or a reward model's folder or Hub id,
    which has a slash."""
    weight: float = 1.0
    """Its share of the summed reward."""
    label: str | None = Field(None, pattern=r"^\w[\w.-]{0,63}$")
    """What it is logged as. Unset, the name of the function."""
    options: Options = Field(default_factory=dict)
    """Settings of a built-in reward, or further keyword arguments of a function."""

    @property
    def is_model(self) -> bool:
        _, slash, last = self.name.rpartition("/")
        return bool(slash) and ":" not in last and not last.endswith(".py")

    @property
    def logged_as(self) -> str:
        return self.label or self.name.rpartition(":")[2]

    @property
    def functions_by_source(self) -> dict[str, str]:
        """These are the user's own functions that `by_source` names."""
        sources = self.options.get("sources", {}) if self.name == "by_source" else {}
        return {source: name for source, name in sources.items() if ":" in name}

    def with_functions(self, rename: Callable[[str], str]) -> Self:
        if own := {source: rename(name) for source, name in self.functions_by_source.items()}:
            return self.model_copy(update={"options": {"sources": self.options["sources"] | own}})
        return self.model_copy(update={"name": rename(self.name)})

    def builtin_options(self) -> Any:
        return BUILTIN_OPTIONS[self.name].model_validate(self.options)

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in ("reward_kwargs", "kwargs"):
            return f"unknown key '{key}'; did you mean 'options'?"
        if any(key in kind.model_fields for kind in BUILTIN_OPTIONS.values()):
            return f"unknown key '{key}'; did you mean 'options: {{{key}: ...}}'?"
        return super().explain_unknown(key)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @field_validator("name")
    @classmethod
    def _name_function(cls, name: str) -> str:
        return f"{name}:{DEFAULT_FUNCTION}" if name.endswith(".py") else name

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.is_model and (self.options or self.label):
            raise ValueError("a reward model takes no 'options' and no 'label'")
        if self.options and BUILTIN_OPTIONS.get(self.name) is NoOptions:
            raise ValueError(f"'{self.name}' takes no options")
        if self.name in BUILTIN_OPTIONS:
            try:
                self.builtin_options()
            except ValidationError as error:
                problems = "; ".join(map(_describe, error.errors()[:5]))
                raise ValueError(f"options of '{self.name}': {problems}") from None
        return self


class ScoringSpec(Spec):
    on_failure: OnFailure = "penalize"
    """A sample on which a reward or the environment raises, crashes or passes a limit gets the lower of 0 and
    its group's lowest reward, or is left out of the loss."""
    max_failure_share: float = Field(0.5, gt=0, le=1)
    """The job stops, with the traceback, when this share of a step's samples fail. A step of under 32 samples
    is judged with those before it."""
    seconds: float = Field(60, gt=0, le=1e5)
    """For each sample of a reward's call, or one request to a judge. Time in the queue does not count."""
    memory_gib: float = Field(4, gt=0, le=1e5)
    """Resident memory of one reward process, with all that it starts; shared pages count once. It is read
    every 0.1 s, and new descendants are noticed within 1 s."""
    processes: int = Field(4, ge=1, le=256)
    """Calls of plain functions that run at once, each in a process of its own. Raise it for slow ones."""
    concurrency: int = Field(32, ge=1, le=4096)
    """Calls that run at once of each async function or judge. They share one further process, so they must
    not block."""


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    text = "this key is required" if problem["type"] == "missing" else problem["msg"]
    text = text.removeprefix("Value error, ")
    return f"{key}: {text[0].lower()}{text[1:]}" if key else text
