import pytest


@pytest.fixture(scope="module")
def cluster():
    from services.cluster import ray_cluster

    with ray_cluster(num_cpus=4, num_gpus=0):
        yield


@pytest.fixture(scope="session")
def tool_user(tmp_path_factory):
    from tests.services.tool_user import save_tool_user

    return save_tool_user(tmp_path_factory.mktemp("tool-user"))
