import pytest


@pytest.fixture(scope="module")
def cluster():
    from services.cluster import ray_cluster

    with ray_cluster(num_cpus=4, num_gpus=0):
        yield
