"""Scored groups become the sample records of the run folder here."""

from collections.abc import Sequence

from pydantic_core import to_jsonable_python

from paceline.protocol.records import SampleRecord
from paceline.services.controller.scoring.group_scorer import ScoredGroup


def sample_records(
    step: int, groups: Sequence[ScoredGroup], columns: Sequence[str] = ()
) -> list[SampleRecord]:
    records = []
    for group in groups:
        lengths, truncated = group.batch.completion_lengths.numpy(), group.batch.truncated.tolist()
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
                tokens=lengths[index],
                truncated=truncated[index],
                policy_version=oldest_versions[index],
                filtered=group.is_filtered,
                rewards=group.rewards[index].parts,
                unparsed=group.rewards[index].unparsed,
                error=group.rewards[index].error,
                turns=group.episodes[index].turns if group.episodes else None,
                columns=shown,
            )
            for index, completion in enumerate(group.completions)
        ]
    return records
