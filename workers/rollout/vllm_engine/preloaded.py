"""The fork server imports this. vLLM itself forks after the same imports, so they leave CUDA untouched."""

from importlib import import_module

from paceline.workers.runtime.importing import collection_paused

with collection_paused():
    import_module("vllm.v1.engine.core")
