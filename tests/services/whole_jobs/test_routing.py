"""Which replica a group goes to."""

import json

from paceline.services.controller.groups.actor_group import ActorGroup
from tests.services.jobs import run_job, tiny_job


def test_each_group_goes_whole_to_the_least_loaded_replica(warm_cluster, tiny, tmp_path, monkeypatch):
    shares, stream = [], ActorGroup.stream

    def noting(group, rank, method, request):
        shares.append((rank, [len(each.seeds) for each in request.groups]))
        return stream(group, rank, method, request)

    monkeypatch.setattr(ActorGroup, "stream", noting)
    job = tiny_job(tmp_path, tiny(), steps=1, rollout={"replicas": 2})
    prompts = ["long " * 40, "a", "b", "c"]  # Held-out rows keep their order.
    (tmp_path / "test.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    run_job(job)
    evaluation, step = [(0, [1]), (1, [1, 1, 1])], [(0, [4]), (1, [4])]
    assert shares == evaluation + step + evaluation
