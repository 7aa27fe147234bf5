import re

import pytest

from protocol.job import JobSpec
from protocol.records import StepMetrics
from protocol.spec import Spec


def keys(model):
    for name, field in model.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, Spec)
        yield from keys(field.annotation) if is_section else [name]


@pytest.mark.parametrize(("page", "model"), [("job-file.md", JobSpec), ("runs.md", StepMetrics)])
def test_every_key_is_in_the_manual(pytestconfig, page, model):
    named = re.findall(r"`(?:\w+\.)*(\w+)`", (pytestconfig.rootpath / "docs" / page).read_text())
    assert not set(keys(model)) - set(named)
