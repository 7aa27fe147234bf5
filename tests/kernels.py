import importlib
import os

from workers.hardware import visible_gpus

KERNEL_MODULES = [
    "triton.experimental.gluon",
    "workers.engine.attention_kernels",
    "workers.engine.rotary_kernels",
    "workers.engine.softmax_kernels",
    "workers.engine.sum_kernel",
    "workers.sync.checksum_kernel",
]


def interpret_kernels_without_a_gpu():
    if not visible_gpus():
        # Triton decides as it defines each kernel, its own too. Child processes must not inherit this.
        os.environ["TRITON_INTERPRET"] = "1"
        for module in KERNEL_MODULES:
            importlib.import_module(module)
        del os.environ["TRITON_INTERPRET"]
