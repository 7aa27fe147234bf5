"""The `data` and `vision` sections of a job."""

import os
import re
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, WrapValidator, model_validator

from paceline.protocol.config.spec import Spec, Text, as_list

BUILTIN_DATA = "builtin:"
HUB_DATA = "hf:"
_BRACES = "name a column as {question}, and write other braces twice, as {{ and }}"


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Returns each literal text with the column after it. Unlike `str.format`, it evaluates nothing."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError:
        raise ValueError(f"a brace has no partner; {_BRACES}") from None
    parts: list[tuple[str, str | None]] = []
    for text, name, style, conversion in parsed:
        if style or conversion or (name and not re.fullmatch(r"[\w .-]+", name)):
            raise ValueError(f"the braces at {name!r:.40} hold more than a column's name; {_BRACES}")
        # Taken for a column, \boxed{answer} would give the answer away.
        if name and (command := re.search(r"\\[a-zA-Z]{2,}\Z", text)):
            raise ValueError(
                f"{command[0]}{{{name}}} could be LaTeX or a column; write {command[0]}{{{{{name}}}}} for "
                f"that very text, or {command[0]}{{{{{{{name}}}}}}} for the column's value in braces"
            )
        parts.append((text + "{}", None) if name == "" else (text, name))
    return parts


class TurnTemplate(Spec):
    role: Text
    content: str


def template_columns(template: str | list[TurnTemplate]) -> list[str]:
    texts = [template] if isinstance(template, str) else [turn.content for turn in template]
    return [name for text in texts for _, name in template_parts(text) if name]


def _checked_template(template: str | list[TurnTemplate]) -> str | list[TurnTemplate]:
    if not template_columns(template):
        raise ValueError(f"it names no column, so all prompts would be the same; {_BRACES}")
    return template


# These two choose a union's member themselves, as pydantic would report how each member failed.
def _text_or_turns(given: Any, _: Any) -> Any:
    if isinstance(given, dict):
        raise ValueError("give text or a list of {role, content}; put text that starts with { in quotes")
    return TypeAdapter(list[TurnTemplate] if isinstance(given, list) else str).validate_python(given)


def _path_or_section(given: Any, _: Any) -> Any:
    return TypeAdapter(SourceSpec if isinstance(given, dict | SourceSpec) else Text).validate_python(given)


Template = Annotated[
    str | list[TurnTemplate], WrapValidator(_text_or_turns), AfterValidator(_checked_template)
]
SystemPrompt = Annotated[str, Field(pattern=r"\S")]
ColumnMapping = dict[Text, Text | None]


class SourceSpec(Spec):
    path: Text
    """A file, glob, folder, Hub dataset or built-in task."""
    weight: float | None = Field(None, gt=0, le=1e9)
    """Its share of the rows that are drawn. Where another source has a weight, unset means 1."""
    split: Text | None = None
    """The split of a Hub dataset or a folder. Unset, `train`; for held-out rows, `test` or `validation`."""
    config: Text | None = None
    """The configuration of a Hub dataset that has several."""
    revision: Text | None = None
    """A Hub dataset's branch, tag or commit."""
    columns: ColumnMapping | None = None
    """In place of `data.columns`."""
    template: Template | None = None
    """In place of `data.template`."""
    system: SystemPrompt | None = None
    """In place of `data.system`."""

    @classmethod
    def of(cls, source: "str | SourceSpec") -> "SourceSpec":
        return SourceSpec.model_construct(path=source) if isinstance(source, str) else source


DataSource = str | SourceSpec
Sources = Annotated[
    list[Annotated[Text | SourceSpec, WrapValidator(_path_or_section)]], BeforeValidator(as_list)
]


def _as_written(given: Any) -> Any:
    """A job file's scalars are read as text, so a job that is given as JSON must hold them so too."""
    return str(given).lower() if isinstance(given, bool | int) else given


class DataSpec(Spec):
    train: Sources = Field(min_length=1)
    """Files, globs, folders, Hub datasets or built-in tasks, each a name or `{path, weight, ...}`."""
    eval: Sources = Field(default_factory=list)
    """Held-out rows, in the same forms. Those that are also in `train` are left out and counted."""
    epochs: float | None = Field(None, gt=0, le=10**4)
    """Passes over the training rows, in place of `steps`."""
    columns: ColumnMapping | None = None
    """Which of the data's columns holds each of ours, as in `{prompt: problem}`. Null removes a column."""
    template: Template | None = None
    """Makes each prompt from its row's columns, as in `"Solve: {problem}"`. Text, or a list of turns."""
    system: SystemPrompt | None = None
    """A system prompt for every row that has none of its own."""
    shuffle: bool = True
    """Without it, every epoch takes the rows as they are written, as a curriculum needs."""
    chat: bool | None = None
    """Whether a text prompt goes through the chat template, as one user turn. Unset, a `question`, a
    `problem` and a row with a `system` column do, and a `prompt` does not. Conversations always do."""
    chat_options: dict[Text, Annotated[str, BeforeValidator(_as_written)]] = Field(default_factory=dict)
    """Variables of the chat template, such as `{enable_thinking: false}`. One that it does not read is
    refused."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt. Unset, it is what the model's context leaves beside `rollout.max_new_tokens`."""
    max_tokens: int | None = Field(None, ge=2)
    """For offline algorithms, the longest prompt and completion together. Unset, the model's context."""
    overlong: Literal["refuse", "drop"] = "refuse"
    """What to do with a longer row. Dropped rows are counted. No row is ever truncated."""

    def sources(self, *, held_out: bool = False) -> list[SourceSpec]:
        """Returns each source with the column mapping, template and system prompt that apply to it."""
        return [
            source.model_copy(
                update={
                    "columns": self.columns if source.columns is None else source.columns,
                    "template": source.template or self.template,
                    "system": source.system or self.system,
                }
            )
            for source in map(SourceSpec.of, self.eval if held_out else self.train)
        ]

    @model_validator(mode="after")
    def _refuse_idle_weights(self) -> Self:
        if any(source.weight for source in self.sources(held_out=True)):
            raise ValueError("'weight' has no effect in data.eval, where every row is used once")
        return self


def is_hub_id(name: str, base: Path) -> bool:
    """`owner/name` is a Hub id, unless it ends as a data file does or `base` has a folder called `owner`."""
    if re.search(r"\.(jsonl?|ndjson|parquet|[ct]sv|arrow|gz|txt|xlsx?|zip)\Z", name, re.IGNORECASE):
        return False
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return match is not None and not os.path.isdir(base / match[1])  # noqa: PTH112 - pathlib may raise


class VisionSpec(Spec):
    max_pixels: int | None = Field(None, ge=32 * 32, le=2**26)
    """A larger image, or frame of a video, is scaled down. Unset, the model's own processor decides. SmolVLM
    takes at least one tile. The export's processor keeps this for images."""
    fps: float = Field(2.0, gt=0, le=240)
    """Frames taken from each second of a video, and the rate of one that is given as frames."""
    max_frames: int = Field(32, ge=2, le=1024)
    """A longer video gives this many, evenly spread. Their number is even."""
    allow_remote: bool = False
    """Fetch the http and https addresses that rows name."""
    train_tower: bool | None = None
    """Train the VLM's vision encoder and its projector. Unset, they are trained, except under LoRA, which
    adapts the language model alone."""
