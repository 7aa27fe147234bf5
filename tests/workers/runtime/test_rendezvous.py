"""Every process group of a role waits as long as the job's `timeouts` say."""

from datetime import timedelta

import torch
import torch.distributed as dist

from paceline.protocol.config.engines import ParallelSpec
from paceline.workers.engine.parallel.mesh import make_mesh
from paceline.workers.engine.state.background_save import BackgroundSave
from tests.ranks import DEADLINE


def timeouts_of_all_groups(device, folder):
    make_mesh(ParallelSpec(fsdp=2, tensor=2), device, has_experts=True)
    (saver := BackgroundSave(torch.device(device))).begin({"weight": torch.ones(3)}, folder)
    saver._writing.result()
    groups = [
        group for group, (backend, _) in dist.distributed_c10d._world.pg_map.items() if backend != "fake"
    ]
    assert saver._group in groups and min(group.size() for group in groups) <= 2
    return {group._get_backend(kind).options._timeout for group in groups for kind in group._device_types}


def test_mesh_axes_and_the_save_group_take_the_timeout_of_their_role(four_ranks, device, tmp_path):
    assert four_ranks.run(timeouts_of_all_groups, device, tmp_path) == [{timedelta(seconds=DEADLINE)}] * 4
