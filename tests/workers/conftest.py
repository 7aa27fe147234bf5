import pytest
import torch.distributed as dist

from tests.ranks import Ranks, join
from workers.rendezvous import open_store


@pytest.fixture(scope="package")
def one_rank(device):
    """Makes this process a group of one."""
    _store, address = open_store("127.0.0.1")
    join(address, device, rank=0, ranks=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="package")
def two_ranks(device):
    ranks = Ranks(2, device)
    yield ranks
    ranks.close()
