import pytest

from paceline.protocol.config.sweeps import name_of_fork, single_job, sweep_jobs
from paceline.protocol.errors import BadInput


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "job.yaml").write_text("model: a/b\ndata: {train: rows.jsonl}\nreward: exact\n")
    return path


def test_each_combination_is_a_job_named_by_what_differs_with_its_own_url(file):
    jobs = sweep_jobs(
        file, ["optimizer.lr=1e-6,1e-5", "algorithm.name=[grpo, rloo]"], ["checkpoint.url=s3://b"]
    )
    assert [(job.name, job.optimizer.lr, job.algorithm.name) for job in jobs] == [
        ("job_lr-1e-6_algorithm-grpo", 1e-6, "grpo"),
        ("job_lr-1e-6_algorithm-rloo", 1e-6, "rloo"),
        ("job_lr-1e-5_algorithm-grpo", 1e-5, "grpo"),
        ("job_lr-1e-5_algorithm-rloo", 1e-5, "rloo"),
    ]
    assert [job.checkpoint.url for job in jobs] == [f"s3://b/{job.name}" for job in jobs]
    assert name_of_fork(jobs[0], 20, ["seed=3"]) == "job_lr-1e-6_algorithm-grpo-from-20_seed-3"


def test_a_swept_section_keeps_the_keys_that_are_set_within_it(file):
    jobs = sweep_jobs(file, ["algorithm.kl_coef=0,0.1", "algorithm=grpo,rloo"], ["algorithm.group_size=4"])
    assert [(job.algorithm.kl_coef, job.algorithm.name, job.algorithm.group_size) for job in jobs] == [
        (kl_coef, name, 4) for kl_coef in (0, 0.1) for name in ("grpo", "rloo")
    ]


def test_a_list_is_swept_only_where_asked_and_no_secret_becomes_a_name(file):
    jobs = sweep_jobs(file, ["lora.targets=[q_proj],[q_proj,v_proj]"], ["rollout.stop=[a,b]"])
    assert [(job.name, job.lora.targets, job.rollout.stop) for job in jobs] == [
        ("job_targets-1", ["q_proj"], ["a", "b"]),
        ("job_targets-2", ["q_proj", "v_proj"], ["a", "b"]),
    ]
    jobs = sweep_jobs(
        file, ["reward.options.api_key=hunter2hunter2,swordfish123"], ["reward={name: 'g.py:f'}"]
    )
    assert [job.name for job in jobs] == ["job_api_key-1", "job_api_key-2"]
    with pytest.raises(BadInput, match="put --sweep before the key"):
        single_job(file, ["seed=[0,1]"])


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["seed=1"], "two values or more"),
        (["seed"], "two values or more"),
        (["seed=1,1"], "a value is given twice"),
        (["seed=1,2", "seed=3,4"], "the key is given twice"),
        (["seed=1,-1"], "seed: input should be greater"),
        ([f"{key}=1,2,3,4,5" for key in ("seed", "steps", "prompts_per_step")], "125 combinations, past the"),
    ],
)
def test_a_bad_sweep_is_refused_whole(file, sweeps, message):
    with pytest.raises(BadInput, match=message):
        sweep_jobs(file, sweeps)
