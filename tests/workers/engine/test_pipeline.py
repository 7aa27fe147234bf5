"""Stages must not wait for each other while their links are still unconnected."""

import uuid
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch.distributed as dist

from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.parallel.mesh import make_mesh
from tests.workers.batches import random_batch
from tests.workers.engine.test_layouts import SPEC, assert_matches_transformers, passes


def passes_on_new_links(name, *arguments):
    """As under NCCL, no transfer of a batch starts before both ends have asked for each of its links."""
    store, rank, start = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.batch_isend_irecv

    def connect_and_start(transfers):
        links = [(rank, each.peer) if each.op is dist.isend else (each.peer, rank) for each in transfers]
        for link in links:
            store.set(f"{name}/{link}/{rank}", "")
        store.wait([f"{name}/{link}/{end}" for link in links for end in link], timedelta(seconds=60))
        return start(transfers)

    make_mesh.cache_clear()  # New groups for NCCL too, unless the pipeline spans all ranks.
    with patch.object(dist, "batch_isend_irecv", connect_and_start):
        return passes(*arguments)


@pytest.mark.parametrize(("layout", "rows"), [("pipeline=2 context=2", 1), ("pipeline=4", 2)])
def test_a_first_step_may_have_fewer_rows_than_stages(on, tiny, layout, rows):
    folder = tiny("qwen3-deep")
    batch = random_batch(groups=rows, size=1, prompt=(20, 20), completion=(4, 4))
    loss = PolicyGradientLoss(SPEC, 0)
    results = on(layout, passes_on_new_links, uuid.uuid4().hex, folder, batch, loss, {})
    assert_matches_transformers(results, folder, batch)
