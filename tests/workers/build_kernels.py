"""Compiles kernels for real cards, without one. Triton's interpreter accepts code that this refuses."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from paceline.workers.engine.kernels import attention, attention_ops, convolution, gated_norm, rotary, softmax
from paceline.workers.engine.kernels import gradient_sum as sum_kernel
from paceline.workers.rollout.vllm_engine import attention_kernels, layer_kernels
from paceline.workers.sync import checksum_kernel as checksum

SHARED_MEMORY = {90: 227 * 1024, 86: 99 * 1024}  # by compute capability: an H100, and an A10 or RTX 3090


def build(kernel, card, usual, types, constants, **options):
    signature = {
        name: "constexpr" if name in constants else types.get(name, usual) for name in kernel.arg_names
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if "*" in kind}
    source = ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", card, 32), options=options)
    assert built.metadata.shared <= SHARED_MEMORY[card], kernel


def build_burst_layers():
    """Each is built as Gemma needs it, and as Qwen3 does."""
    for is_gemma in (True, False):
        constants = {"GELU": is_gemma, "WIDTH": 10_240, "CHUNK": 1024, "PDL": True}
        build(layer_kernels._activate_and_mul, 90, "*bf16", {}, constants, launch_pdl=True)
        constants = {"OFFSET": float(is_gemma), "WIDTH": 2560, "LANES": 4096, "PDL": True}
        constants |= {"residual": None} if is_gemma else {}
        build(layer_kernels._add_and_normalize, 90, "*bf16", {"epsilon": "fp32"}, constants, launch_pdl=True)
    types = dict.fromkeys(("query", "key", "value", "cache", "cos_sin", "query_norm", "key_norm"), "*bf16")
    types |= dict.fromkeys(("positions", "remaining", "rope_positions"), "*i64")
    types |= {"block_tables": "*i32", "epsilon": "fp32", "offset": "fp32"}
    constants = {"QUERIES": 2, "LANES": 2, "SIZE": 256, "BLOCK": 16, "PDL": True}
    build(attention_kernels._append, 90, "i32", types, constants, num_warps=1, launch_pdl=True)


def main(tilings):
    """Attention takes 15 s for each tiling."""
    kernels = (attention.forward_kernel, attention.query_gradient_kernel, attention.key_gradient_kernel)
    types = {"Lse": "*fp32", "Delta": "*fp32", "Tiles": "*i32", "Positions": "*i64", "length": "i32"}
    for card, settings, dim, window_and_cap in (
        (90, attention_ops.HOPPER_PAIRS, 128, (0, 0.0)),
        (90, attention_ops.HOPPER, 128, (4096, 50.0)),
        (90, attention_ops.HOPPER_WIDE_PAIRS, 256, (0, 0.0)),
        (86, attention_ops.PORTABLE, 128, (0, 0.0)),
        (86, attention_ops.WIDE, 256, (0, 0.0)),
    )[:tilings]:
        for kernel, (*tiling, warps, stages) in zip(kernels, settings, strict=True):
            # The kernels for deep trees contain those for plain groups.
            constants = {"C": attention.Constants(16, 2, dim, 32, 32, 0.1, *window_and_cap, *tiling, True)}
            build(kernel, card, "*bf16", types, constants, num_warps=warps, num_stages=stages)

    build(
        sum_kernel._add_kernel, 90, "*fp32", {"Term": "*bf16", "blocks": "i32"}, {"BLOCK": sum_kernel.BLOCK}
    )

    types = {"Rotations": "*fp32", "dWeights": "*fp32", "length": "i32"}
    shape = {"EPS": 1e-6, "HEADS": 16, "KV_HEADS": 8, "HALF": 64, "TOKENS": rotary.TOKENS}
    for direction in ({"BACKWARD": True}, {"BACKWARD": False, "dWeights": None}):
        for norms in ({}, {"QWeight": None, "KWeight": None}):
            build(rotary._norm_and_rotate_kernel, 90, "*bf16", types, shape | direction | norms)

    types = {"DWeight": "*fp32", "total": "i32", "length": "i32"}
    for kernel in (
        convolution._convolve_kernel,
        convolution._convolve_weight_gradient_kernel,
        convolution._convolve_input_gradient_kernel,
    ):
        constants = {"C": 6144, "W": 4, "KEYS": 2048, "D": 128, "BLOCK": 128}
        build(kernel, 90, "*bf16", types, constants, num_warps=8)

    for kernel in (gated_norm._gated_norm_kernel, gated_norm._gated_norm_gradient_kernel):
        constants = {"EPS": 1e-6, "D": 128, "BLOCK": 128}
        build(kernel, 90, "*bf16", {"DWeight": "*fp32", "rows": "i32"}, constants, num_warps=8)

    for cap in (None, 30.0):
        constants = {"WIDTH": 151_936, "SCALE": 1.0, "CAP": cap, "TEMPERATURE": 0.7, "BLOCK": softmax.BLOCK}
        for kernel in (softmax._statistics_kernel, softmax._gradient_kernel):
            build(
                kernel,
                90,
                "*fp32",
                {"Logits": "*bf16", "Targets": "*i64"},
                constants,
                num_warps=softmax.WARPS,
            )

    build(checksum._checksums_kernel, 90, "*i64", {}, {"ROWS": checksum._ROWS, "COLUMNS": checksum._COLUMNS})
    build_burst_layers()


if __name__ == "__main__":
    main(int(sys.argv[1]))
