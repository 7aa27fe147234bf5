import functools
import os

import pytest
from hypothesis import settings

from workers.hardware import visible_gpus

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_configure():
    os.environ.pop("RAY_ADDRESS", None)  # Tests start their own clusters, never someone else's.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen3-tied") is the folder of that model, with its tokenizer. Do not change it."""
    from tests.tiny import save_model

    @functools.cache
    def folder(variant="llama-tied", seed=0):
        return save_model(tmp_path_factory.mktemp(variant), variant, seed)

    return folder
