"""Encoding rows that may show images and videos."""

from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Media, Row
from paceline.services.data.media.markers import (
    as_parts,
    expanded,
    marked_kinds,
    media_columns,
    media_keys,
    with_markers,
)
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.data.prompt_set import Prompt, TokenizedExample
from paceline.services.data.prompts import Encoder
from paceline.services.data.rows.examples import Example, joined
from paceline.services.data.rows.turns import as_turns

_ROWS_AT_ONCE = 64
_DECODERS = 8


class MediaEncoder(Encoder):
    """Wraps a text encoder. Limits apply once placeholders are expanded, so none cuts an image."""

    def __init__(self, text: Encoder, multimodal: MultimodalProcessor | None) -> None:
        super().__init__(text.spec, text.prompt_limit, text.limit)
        self._text, self._multimodal = text, multimodal

    def nothing_fits(self, rows: int) -> BadInput:
        return self._text.nothing_fits(rows)

    def encode(self, rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Prompt]]:
        if self._multimodal is None:
            yield from self._text.encode((where, _refuse_media(item, where)) for where, item in rows)
            return
        rows, multimodal = iter(rows), self._multimodal
        placeholders = list(multimodal.architecture.placeholders.values())
        with ThreadPoolExecutor(_DECODERS) as threads:
            while chunk := [
                (where, *_extract_media(item, where)) for where, item in islice(rows, _ROWS_AT_ONCE)
            ]:
                prompts = self._text.encode(
                    (where, _for_template(item, media)) for where, item, media in chunk
                )
                sizes = threads.map(lambda each: multimodal.expansions(each[2], each[0]), chunk)
                for (where, item, media), (_, prompt), own in zip(chunk, prompts, sizes, strict=True):
                    row = item if isinstance(item, Row) else Row(prompt=item.prompt)
                    prompt = prompt._replace(row=row, media=tuple(media), where=where)
                    yield where, _with_expansions(prompt, placeholders, [each.ids for each in own])


def _refuse_media(item: Row | Example, where: str) -> Row | Example:
    """Without markers, a column of that name may be anything."""
    if media_columns(item.columns or {}) and marked_kinds([_conversation(item).prompt]):
        raise BadInput(f"{where}: this row shows images or video, and the model reads only text")
    return item


def _conversation(item: Row | Example) -> Any:
    if not isinstance(item.prompt, str):
        return item
    if isinstance(item, Row):
        return item.model_copy(update={"prompt": as_turns(item.prompt)})
    prompt, completions, *_ = joined(item.prompt, item.completions, chat=True)
    return item._replace(prompt=prompt, completions=completions)


def _extract_media(item: Row | Example, where: str) -> tuple[Any, list[Media]]:
    columns = media_columns(item.columns or {})
    _refuse_lost_files(item, set(media_keys(columns).values()), where)
    if not columns:
        return item, []
    conversation = _conversation(item)
    if not isinstance(item, Row):
        prompt, media = with_markers(conversation.prompt, conversation.completions[0], columns, where)
        return conversation._replace(prompt=prompt), media
    prompt, media = with_markers(conversation.prompt, [], columns, where)
    # Rewards get a row with each group, so they get only the names of files.
    kept = {
        name: value for name, value in conversation.columns.items() if name not in columns or _is_name(value)
    }
    return conversation.model_copy(update={"prompt": prompt, "columns": kept}), media


def _refuse_lost_files(item: Row | Example, given: Container[str], where: str) -> None:
    """Where a row has no such column at all, a marker may be text, such as HTML's."""
    for name, kind in media_keys(item.columns or {}).items():
        if kind not in given and kind in marked_kinds([_conversation(item).prompt]):
            raise BadInput(f"{where}: the text has <{kind}>, and '{name}' is empty")


def _is_name(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(isinstance(name, str) and not name.startswith("data:") for name in names)


def _for_template(item: Any, media: list[Media]) -> Any:
    if not media:
        return item
    kinds = {each.kind for each in media}
    if not isinstance(item, Example):
        return item.model_copy(update={"prompt": as_parts(item.prompt, kinds)})
    prompt: Any = item.prompt
    completions: list[Any] = item.completions
    return item._replace(
        prompt=as_parts(prompt, kinds), completions=[as_parts(c, kinds) for c in completions]
    )


def _with_expansions(prompt: Prompt, placeholders: list[int], expansions: Sequence[np.ndarray]) -> Prompt:
    def count(*runs: np.ndarray) -> int:
        return int(np.isin(np.concatenate(runs), placeholders).sum())

    def grown(tokenized: TokenizedExample) -> TokenizedExample:
        first = count(tokenized.prompt)
        completions = [expanded(ids, placeholders, iter(expansions[first:])) for ids in tokenized.completions]
        trained = (
            np.ones(len(tokenized.completions[0]), bool) if tokenized.trained is None else tokenized.trained
        )
        repeats = np.ones(len(trained), int)
        is_placeholder = np.isin(tokenized.completions[0], placeholders)
        repeats[is_placeholder] = [len(ids) for ids in expansions[first:][: is_placeholder.sum()]]
        if any(count(ids) for ids in tokenized.completions) and trained[is_placeholder].any():
            raise BadInput(f"{prompt.where}: an image or a video lies within the part that is trained")
        return TokenizedExample(
            expanded(tokenized.prompt, placeholders, iter(expansions)),
            tuple(completions),
            None if tokenized.trained is None else trained.repeat(repeats),
            first + int(is_placeholder.sum()),
        )

    wholes: list[tuple] = [
        (last.prompt, ids) for last in prompt.tokenized_examples[-1:] for ids in last.completions
    ]
    for runs in wholes or [(prompt.ids,)]:
        if (written := count(*runs)) != len(expansions):
            raise BadInput(
                f"{prompt.where}: the row has {len(expansions)} images and videos, and its text "
                f"has {written} of the model's placeholders once it is through the chat template"
            )
    if not expansions:
        return prompt
    tokenized_examples = tuple(map(grown, prompt.tokenized_examples))
    ids = (
        tokenized_examples[0].prompt
        if tokenized_examples
        else expanded(prompt.ids, placeholders, iter(expansions))
    )
    return prompt._replace(ids=ids, tokenized_examples=tokenized_examples)
