"""Imported once by the process that forks the tests' ranks, since that takes seconds."""

import importlib

from paceline.workers.runtime.importing import collection_paused
from tests.kernels import interpret_kernels_without_a_gpu

with collection_paused():
    interpret_kernels_without_a_gpu()
    for module in ("paceline.workers.trainer", "peft", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
