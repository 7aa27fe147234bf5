"""The head alone, forward and backward: log-probs, entropy and a loss with a weight per token."""

import importlib.util
from pathlib import Path

import torch
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
from trl.kernels import ChunkedLogProbFunction

from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.workloads import CONFIG
from paceline.workers.engine.head.chunked import Head
from paceline.workers.engine.kernels.softmax import TritonSoftmax

TOKENS = 16_384


def trl_logprobs(hidden, weight, targets, chunk=32_768):
    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, chunk, None, 1.0, ("entropy",))[0]


def verl_head():
    """Loaded by path: importing verl would need its pinned dependencies."""
    package = importlib.util.find_spec("verl")
    if package is None:
        raise SystemExit("install verl first: uv pip install --no-deps verl==0.9.1")
    path = Path(package.origin).parent / "utils/experimental/torch_functional.py"
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("verl_head", path)
    )
    spec.loader.exec_module(module)
    return module.FusedLinearForPPO


def contenders(size):
    hidden = torch.randn(TOKENS, size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = (
        0.02 * torch.randn(CONFIG.vocab_size, size, device="cuda", dtype=torch.bfloat16)
    ).requires_grad_()
    targets = torch.randint(CONFIG.vocab_size, (TOKENS,), device="cuda")
    weights = torch.randn(TOKENS, device="cuda") / TOKENS
    head, verl = Head(TritonSoftmax()), verl_head()

    def token_loss(part, logprob, _):
        return (logprob * weights[part]).sum()

    def backward(loss):
        return lambda: torch.autograd.grad(loss(), (hidden, weight))

    @torch.no_grad()
    def products():
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    return {
        "Paceline": [
            backward(lambda: head.loss(hidden, weight, None, targets, token_loss, trains_entropy=False)[0])
        ],
        "Paceline, sequence-level loss": [
            backward(lambda: head.scores(hidden, weight, None, targets)[0] @ weights)
        ],
        "TRL": [backward(lambda: trl_logprobs(hidden, weight, targets) @ weights)],
        "verl": [
            backward(lambda chunk=chunk: verl(chunk)(hidden, weight, targets)[0].float() @ weights)
            for chunk in (512, 2048)
        ],
        "Liger (no entropy, no weights)": [
            backward(lambda: liger_fused_linear_cross_entropy(hidden, weight, targets))
        ],
        "three matrix products alone": [products],
    }


def main():
    print_setting("triton", "trl", "verl", "liger-kernel")
    for size in (1024, 4096):
        costs = {
            name: min(measure(work, 7) for work in settings) for name, settings in contenders(size).items()
        }
        rows = [
            [
                name,
                f"{cost.seconds * 1e3:.1f}",
                f"{cost.seconds / costs['Paceline'].seconds:.2f}",
                f"{cost.extra_gib:.1f}",
            ]
            for name, cost in costs.items()
        ]
        print_table([f"Hidden {size}", "ms", "Over Paceline's", "Extra GiB"], rows)


if __name__ == "__main__":
    main()
