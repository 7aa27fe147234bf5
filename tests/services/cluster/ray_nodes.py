"""A cluster of real Ray nodes on this machine's loopback."""

import os
import secrets
from contextlib import contextmanager

import pytest
from ray._private import ray_constants
from ray.cluster_utils import Cluster

from paceline.services.cluster.connection import make_private_home, private_environment
from paceline.services.cluster.daemons import private_daemons

SMALL = {"object_store_memory": 2**27, "dashboard_agent_listen_port": 0}


@contextmanager
def ray_nodes(home, head_cpus):
    """`RAY_ADDRESS` names it within the block."""
    make_private_home(home)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray reads it once per process.
    # A node ends if its dashboard agent takes 15 s to start, as it may on a busy machine. These have none.
    with pytest.MonkeyPatch.context() as patch, private_daemons():
        for name, value in (private_environment() | {"HOME": str(home)}).items():
            patch.setenv(name, value)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        head = {"num_cpus": head_cpus, "num_gpus": 0, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head | SMALL)
        patch.setenv("RAY_ADDRESS", cluster.address)
        try:
            yield cluster
        finally:
            cluster.shutdown()
