import pytest
import torch.distributed as dist

from paceline.protocol.config.engines import ParallelSpec
from paceline.workers.runtime.rendezvous import open_store
from tests.ranks import Ranks, join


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


@pytest.fixture(scope="package")
def four_ranks(device):
    ranks = Ranks(4, device)
    yield ranks
    ranks.close()


@pytest.fixture
def on(request):
    """on("fsdp=2 tensor=2", function, *args) calls function(*args, that layout) on each of its ranks."""

    def run(text, function, *args):
        layout = ParallelSpec(**dict(part.split("=") for part in text.split()))
        if layout.ranks == 1:
            return [function(*args, layout)]
        return request.getfixturevalue({2: "two_ranks", 4: "four_ranks"}[layout.ranks]).run(
            function, *args, layout
        )

    return run
