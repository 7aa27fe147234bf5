import importlib
import os
from dataclasses import replace

from paceline.workers.runtime.hardware import visible_gpus

KERNEL_MODULES = [
    "triton.experimental.gluon",
    "paceline.workers.engine.kernels.attention",
    "paceline.workers.engine.kernels.convolution",
    "paceline.workers.engine.kernels.gated_norm",
    "paceline.workers.engine.kernels.rotary",
    "paceline.workers.engine.kernels.softmax",
    "paceline.workers.engine.kernels.gradient_sum",
    "paceline.workers.rollout.vllm_engine.attention_kernels",
    "paceline.workers.sync.checksum_kernel",
]


def interpret_kernels_without_a_gpu():
    if not visible_gpus():
        # Triton decides as it defines each kernel, its own too. Child processes must not inherit this.
        os.environ["TRITON_INTERPRET"] = "1"
        for module in KERNEL_MODULES:
            importlib.import_module(module)
        del os.environ["TRITON_INTERPRET"]
        spare_the_interpreter_idle_work()


def spare_the_interpreter_idle_work():
    """Over half of its time goes to overflow checks whose results it drops, and to patching `tl` at each
    call.
    """
    from triton.runtime import interpreter

    builder, launch, patched = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, set()
    builder.options = replace(builder.options, sanitize_overflow=False)

    def launch_afresh(executor, *arguments, **options):
        patched.clear()  # The launch before has undone its patches.
        return launch(executor, *arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call
