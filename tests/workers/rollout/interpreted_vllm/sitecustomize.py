"""With this folder on its path, a process of vLLM's CPU build runs Triton kernels in the interpreter."""

import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

from triton.backends import backends

from tests.kernels import spare_the_interpreter_idle_work

backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))  # vLLM looks for one.
spare_the_interpreter_idle_work()
