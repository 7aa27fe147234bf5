"""The reward of job.yaml. Its actor may be on any node."""

import re


def starts_with_answer(completion: str, answer: str) -> bool:
    return re.match(rf"\s*{re.escape(answer)}\b", completion) is not None
