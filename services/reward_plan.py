"""What can be known of a job's rewards before anything is sampled."""

from collections.abc import Sequence

from protocol.errors import BadInput
from protocol.job import JobSpec
from protocol.messages import Row
from workers.rewards.builtin import final_number, numeric
from workers.rewards.scorer import Scorer


def check_rewards(job: JobSpec, rows: Sequence[tuple[str, Row]]) -> list[str]:
    """Refuses rewards that cannot score these rows, and returns warnings."""
    scorer = Scorer(job.function_rewards)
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
