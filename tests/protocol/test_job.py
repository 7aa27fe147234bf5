import pytest

from paceline.protocol.config.job import JobSpec


def job(**settings):
    return JobSpec(model="m", data={"train": "rows.jsonl"}, reward="exact", **settings)


@pytest.mark.parametrize(
    ("settings", "remedy", "message"),
    [
        ({"algorithm": {"clip": 0.1}}, {"algorithm": {"clip": 0.1, "epochs": 2}}, "clip has no effect"),
        ({"algorithm": {"importance_cap": 3}}, {"rollout": {"max_staleness": 1}}, "cap has no effect"),
        ({"sync": {"transport": "ipc"}, "placement": "separate"}, {"placement": "auto"}, "cannot link"),
        ({"sync": {"transport": "nccl"}, "device": "cpu"}, {"device": "cuda"}, "cannot link"),
    ],
)
def test_a_setting_that_no_machine_could_honour_is_refused(settings, remedy, message):
    with pytest.raises(ValueError, match=message):
        job(**settings)
    assert job(**settings | remedy) != job()


def test_a_key_outside_its_section_is_pointed_there():
    with pytest.raises(ValueError, match=r"did you mean 'optimizer\.lr'"):
        job(lr=1e-5)
