import re
from typing import get_args

import pytest

from protocol.algorithms import ALGORITHMS
from protocol.job import JobSpec
from protocol.records import StepMetrics
from protocol.spec import Spec


def keys(model):
    for name, field in model.model_fields.items():
        kinds = (
            (field.annotation, *get_args(field.annotation))
            if type(None) in get_args(field.annotation)
            else [field.annotation]
        )
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Spec)]
        yield from keys(sections[0]) if sections else [name]


PAGES = [
    ("job-file.md", JobSpec),
    ("runs.md", StepMetrics),
    *(("algorithms.md", s) for s in ALGORITHMS.values()),
]


@pytest.mark.parametrize(("page", "model"), PAGES)
def test_every_key_is_in_the_manual(pytestconfig, page, model):
    named = re.findall(r"`(?:\w+\.)*(\w+)[`:]", (pytestconfig.rootpath / "docs" / page).read_text())
    assert not set(keys(model)) - set(named)
