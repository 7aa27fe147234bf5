import json
import shutil

import pytest

from tests.services.api.servers import TOKEN, UNCHECKED_JOB, make_home, serving, tiny_job
from tests.warm_python import hook_variables

CURIOUS = """
import os
from scales import SCALE

assert "PACELINE_TOKEN" not in os.environ
print("I found", open(os.environ["RAY_AUTH_TOKEN_PATH"]).read(), "\\x1b[31m")

def length(completion):
    return len(set(completion)) * SCALE
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory, warm_executable):
    """It has a token, and a Ray cluster of its own."""
    home = make_home(tmp_path_factory.mktemp("service"))
    with serving(home, TOKEN, variables=hook_variables(warm_executable)) as server:
        yield server


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test(request):
    """A failed test's endless job would fail those after it."""
    server = request.getfixturevalue("server") if "server" in request.fixturenames else None
    yield
    if server:
        server.cancel_all()


@pytest.fixture(scope="package")
def held(server, tmp_path_factory):
    """It has no token, shares the other's cluster, and starts no job."""
    options = ["--no-token", "--max-jobs", "0", "--max-upload-mib", "1"]
    variables = server.joining | {"RAY_AUTH_TOKEN": ""}
    with serving(make_home(tmp_path_factory.mktemp("held")), "", options, variables) as held:
        yield held


@pytest.fixture(scope="package")
def private(server, tmp_path_factory):
    """It is like `held`, with the token that a server makes by default."""
    variables = server.joining | {"RAY_AUTH_TOKEN": ""}
    with serving(
        make_home(tmp_path_factory.mktemp("private")), "", ["--max-jobs", "0"], variables
    ) as private:
        yield private


@pytest.fixture(scope="package")
def finished(server, tiny, tmp_path_factory):
    """Returns the id of a run of 12 steps, submitted by the command from a folder that is gone since."""
    laptop = make_home(tmp_path_factory.mktemp("laptop"))
    (laptop / "curious.py").write_text(CURIOUS)
    (laptop / "scales.py").write_text("SCALE = 0.25\n")
    job = tiny_job(
        tiny,
        steps=12,
        data={"train": "rows.jsonl", "eval": "rows.jsonl"},
        reward=["exact", "curious.py:length"],
        algorithm={"group_size": 4, "kl_coef": 0.01},
        optimizer={"lr": 3e-3},
        eval={"every": 4},
        checkpoint={"every": 5},
        logging={"tensorboard": True, "wandb": True, "wandb_project": "sums", "wandb_entity": "team"},
    )
    (laptop / "sums.json").write_text(json.dumps(job))
    job_id = server.cli("submit", "sums.json", cwd=laptop).strip()
    shutil.rmtree(laptop)
    server.reach(job_id, "succeeded")
    return job_id


@pytest.fixture
def stocked(held, server, finished):
    """Returns the id of a job of `held` with a real run's records."""
    job_id = held.submit(UNCHECKED_JOB)
    for name in ("metrics.jsonl", "evals.jsonl", "samples.jsonl", "events.jsonl", "logs/controller.log"):
        shutil.copy(server.state / finished / name, held.state / job_id / name)
    return job_id
