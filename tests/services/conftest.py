import pytest


@pytest.fixture(scope="module")
def cluster():
    from paceline.services.cluster.connection import ray_cluster

    with ray_cluster(num_cpus=4, num_gpus=0):
        yield


@pytest.fixture(scope="session")
def tool_user(tmp_path_factory):
    from tests.services.tool_user import save_tool_user

    return save_tool_user(tmp_path_factory.mktemp("tool-user"))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from tests.services.s3_server import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def bucket(s3, tmp_path):
    """An empty prefix on a real S3 server."""
    return f"{s3}/{tmp_path.name}"
