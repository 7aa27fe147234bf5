"""Scored groups become the sample records of the run folder here."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from paceline.protocol.records import CallRecord, SampleRecord
from paceline.services.controller.rollout.trajectory import Episode
from paceline.services.controller.scoring.group_scorer import ScoredGroup


def sample_records(
    step: int, groups: Sequence[ScoredGroup], columns: Sequence[str] = ()
) -> list[SampleRecord]:
    records = []
    for group in groups:
        lengths, truncated = group.batch.completion_lengths.numpy(), group.batch.truncated.tolist()
        tokens = group.batch.response_lengths().tolist()
        oldest_versions = group.batch.tokens.policy_version.numpy()[lengths.cumsum() - lengths]
        shown = {
            name: to_jsonable_python(group.row.column(name), fallback=str, bytes_mode="hex")
            for name in columns
        }
        records += [
            SampleRecord(
                step=step,
                epoch=group.draw.epoch,
                row=group.draw.row,
                index=index,
                prompt=group.row.prompt,
                completion=completion,
                answer=group.row.answer,
                reward=group.rewards[index].total,
                advantage=group.advantages[index],
                tokens=tokens[index],
                truncated=truncated[index],
                policy_version=oldest_versions[index],
                filtered=group.is_filtered,
                rewards=group.rewards[index].parts,
                unparsed=group.rewards[index].unparsed,
                error=group.rewards[index].error or (group.episodes[index].error if group.episodes else None),
                columns=shown,
                pictures=[each.name for each in group.thumbnails],
                **(_of_episode(group.episodes[index]) if group.episodes else {}),
            )
            for index, completion in enumerate(group.completions)
        ]
    return records


def _of_episode(episode: Episode) -> dict[str, Any]:
    return {
        "turns": episode.turns,
        "calls": [CallRecord(**call._asdict()) for call in episode.calls],
        "branches": max(1, len({call.branch for call in episode.calls} - {None})),
    }
