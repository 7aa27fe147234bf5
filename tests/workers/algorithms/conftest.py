import functools

import pytest


@pytest.fixture(scope="package")
def classifier(tiny, tmp_path_factory):
    """classifier("qwen3") is the folder of that model with a scalar head, as transformers saves one."""
    from tests.workers.algorithms.plain import save_classifier  # Triton must not load before it is set up.

    @functools.cache
    def folder(variant="llama-tied"):
        return save_classifier(tiny(variant), tmp_path_factory.mktemp(f"{variant}-classifier"))

    return folder


@pytest.fixture
def own(tmp_path):
    """own("logprob", "-logprob") names a user's function with those parameters and that result."""

    def write(parameters, result):
        file = tmp_path / f"mine{len(list(tmp_path.glob('mine*.py'))) or ''}.py"
        file.write_text(f"import torch\n\ndef f({parameters}):\n    return {result}\n")
        return f"{file}:f"

    return write
