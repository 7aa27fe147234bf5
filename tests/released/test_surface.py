"""What has been released stays."""

from paceline.protocol.config.rollout import RolloutSpec
from tests.released import surface


def test_no_key_value_default_flag_route_field_or_argument_is_gone():
    assert not sorted(surface.lost(surface.recorded(), surface.present()))


def test_whatever_is_new_is_recorded():
    new = sorted(surface.present() - surface.recorded())
    assert not new, "if these are meant to stay, run python -m tests.released.surface"


def test_a_removed_key_another_default_or_a_narrower_bound_would_show():
    schema = RolloutSpec.model_json_schema()
    del schema["properties"]["tensor"]
    schema["properties"]["replicas"]["default"] = 2
    schema["properties"]["max_turns"]["maximum"] = 10
    schema["properties"]["max_new_tokens"]["maximum"] = 10**6
    schema["properties"]["temperature"]["maximum"] = 5  # wider
    before = {fact for fact in surface.recorded() if fact.startswith("job.rollout.")}
    lost = surface.lost(before, set(surface.schema_facts("job.rollout", schema, schema)))
    keys = {fact.split()[0].removeprefix("job.rollout.") for fact in lost}
    assert keys == {"tensor", "replicas", "max_turns", "max_new_tokens"}
