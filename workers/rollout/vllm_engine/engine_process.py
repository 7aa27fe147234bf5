"""vLLM's engine process comes from a fork server, which imports vLLM while the replica itself does.

vLLM would spawn that process only once it has read the model's config, and then wait for the same imports.
"""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess


def start_fork_server() -> None:
    """It must come before vLLM's import to save any time. A second call changes nothing."""
    # The server would import from the working directory first, and not from this process's path.
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(filter(None, sys.path)))
    multiprocessing.set_forkserver_preload([f"{__package__}.preloaded"])
    forkserver.ensure_running()
    from vllm.v1.engine import utils

    utils.get_mp_context = _Context


class _Process(ForkServerProcess):
    """It has its parent's environment, as a spawned one does. vLLM sets variables as it reads the config."""

    def start(self) -> None:
        self._environment = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.update(self._environment)
        super().run()


class _Context(ForkServerContext):
    Process = _Process
