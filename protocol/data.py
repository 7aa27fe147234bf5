"""The `data` section of a job."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from protocol.spec import Spec, Text, as_list

BUILTIN_DATA = "builtin:"
Sources = Annotated[list[Text], BeforeValidator(as_list)]


class DataSpec(Spec):
    train: Sources = Field(min_length=1)
    """JSONL or parquet files, globs, or a built-in task such as `builtin:ages/train`."""
    eval: Sources = Field(default_factory=list)
    """Held-out rows, in the same forms."""
    chat: bool = False
    """Send a text prompt through the chat template, as one user turn. Conversations always go through it."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt. Unset, it is what the model's context leaves beside `rollout.max_new_tokens`."""
    max_tokens: int | None = Field(None, ge=2)
    """For offline algorithms, the longest prompt and completion together. Unset, the model's context."""
    overlong: Literal["refuse", "drop"] = "refuse"
    """What to do with a longer row. Dropped rows are counted. No row is ever cut."""
