"""A replica's engine is imported here. The fork server begins before anything imports torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from paceline.protocol.messages import RolloutSetup
from paceline.workers.rollout.vllm_engine.engine_process import start_fork_server
from paceline.workers.runtime.importing import collection_paused

if TYPE_CHECKING:
    from paceline.workers.rollout.engine import RolloutEngine


def import_engine(setup: RolloutSetup) -> Callable[[RolloutSetup], "RolloutEngine"]:
    with collection_paused():
        if setup.engine == "vllm":
            if setup.device == "cuda":  # The CPU build preloads libraries, which takes a new program.
                start_fork_server()
            from paceline.workers.rollout.vllm_engine.engine import VllmEngine

            return VllmEngine
        from paceline.workers.rollout.transformers_engine import TransformersEngine

        return TransformersEngine
