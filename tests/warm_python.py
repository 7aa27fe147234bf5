"""A `python` for Ray's workers that has imported torch and its kin already.

Those imports are four fifths of a tiny job's time. A server makes them once and forks for each worker, which
is still a process of its own. Forks share one hash seed, so test_resume.py takes a second server.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

# The actors' own package is left out, as its import reads the actor's environment.
PRELOADED = (
    "ray._private.workers.default_worker",
    "paceline.protocol.live_state",
    "paceline.workers.episodes.pool",
    "paceline.workers.rewards.pool",
    "paceline.workers.rollout.replica",
    "paceline.workers.sync.source",
    "paceline.workers.trainer",
    "paceline.workers.rollout.transformers_engine",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    # Each worker imports these for its serializers.
    "pyarrow.json",
    "pydantic.v1",
    "ray._common.pydantic_compat",
    "ray._common.usage.usage_lib",
    "ray._private.arrow_serialization",
    "starlette.datastructures",
)
_STREAMS = [0, 1, 2]
_ROOT = Path(__file__).parents[1]


@contextmanager
def warm_python():
    """Gives the command that stands in for `python`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen(64)
        command = [sys.executable, "-m", __name__, "serve", str(listener.fileno())]
        # A fork would see a GPU that it cannot use, and lose the thread of Arrow's allocator.
        own = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=_ROOT, env=own) as server:
            try:
                yield f"{sys.executable} -S {__file__} run {path}"
            finally:
                server.kill()


def warm_ray(command):
    from paceline.services.cluster.connection import ray_cluster

    return ray_cluster(num_cpus=4, num_gpus=0, runtime_env={"py_executable": command})


def hook_variables(command):
    """For the jobs of another process, which calls `ray.init` itself."""
    hook = f"{__name__}.with_warm_workers"
    return {"RAY_RUNTIME_ENV_HOOK": hook, "WARM_PYTHON": command, "PYTHONPATH": str(_ROOT)}


def with_warm_workers(runtime_env):
    return {**(runtime_env or {}), "py_executable": os.environ["WARM_PYTHON"]}


def _run(path, arguments):
    """Lives as long as the fork does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [b"."], _STREAMS)
        connection.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        connection.recv(1)


def _serve(listener):
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    # The first call builds those of all architectures.
    sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the forks.
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return connection
        connection.close()


def _read_rays_settings_again():
    """Ray read them at its import, from the server's environment."""
    importlib.reload(sys.modules["ray._private.ray_constants"])
    sys.modules["ray"]._config.initialize("")


def _become_worker(connection):
    def end_with_the_caller():
        connection.recv(1)
        os._exit(1)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for own, given in zip(_STREAMS, socket.recv_fds(connection, 1, len(_STREAMS))[1], strict=True):
        os.dup2(given, own)
        os.close(given)
    sys.argv, environment, folder = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.modules["torch"].set_num_threads(int(environment.get("OMP_NUM_THREADS", 1)))
    _read_rays_settings_again()
    threading.Thread(target=end_with_the_caller, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "run":
        _run(sys.argv[2], sys.argv[3:])
    else:
        _become_worker(_serve(socket.socket(fileno=int(sys.argv[2]))))
