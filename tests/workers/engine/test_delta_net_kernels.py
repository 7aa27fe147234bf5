"""Linear attention's Triton convolution and gated norm must match PyTorch's and transformers'."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated, l2norm

from paceline.workers.engine.kernels.convolution import convolved
from paceline.workers.engine.kernels.gated_norm import gated_norm


@pytest.mark.parametrize(
    ("shape", "width", "keys", "head", "dtype", "tolerance"),
    [
        ((1, 70, 160), 4, 32, 16, torch.float32, 1e-5),
        ((3, 11, 31), 4, 12, 6, torch.float32, 1e-5),
        ((2, 2, 12), 3, 4, 4, torch.float32, 1e-5),
        pytest.param((2, 1000, 8192), 4, 2048, 128, torch.bfloat16, 0.02, marks=pytest.mark.gpu),
    ],
)
def test_the_convolution_matches_each_sequence_alone(device, shape, width, keys, head, dtype, tolerance):
    torch.manual_seed(0)
    x, weight, d_out = (torch.randn(size).to(device, dtype) for size in (shape, (shape[2], width), shape))
    x[:, 0] *= 1e-3  # so that epsilon counts

    def plain(x, weight, *_):
        out = F.silu(F.conv1d(F.pad(x.mT, (width - 1, 0)), weight[:, None], groups=len(weight))).mT
        return l2norm(out[..., : 2 * keys].unflatten(2, (-1, head))).flatten(2), out[..., 2 * keys :]

    def results(convolve, *inputs):
        out = torch.cat(convolve(*(each.requires_grad_() for each in inputs), keys, head), 2)
        d_x, d_weight = torch.autograd.grad(out, inputs, d_out.to(out.dtype))
        return *out.tensor_split([2 * keys], 2), d_x[:, :1], d_x[:, 1:], d_weight  # each of its own size

    expected = results(plain, x.double(), weight.double())
    for found, wanted in zip(results(convolved, x, weight), expected, strict=True):
        assert_close(found.double(), wanted, atol=tolerance * wanted.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((70, 128), torch.float32, 1e-5),
        ((5, 24), torch.float32, 1e-5),
        pytest.param((16_000, 128), torch.bfloat16, 0.02, marks=pytest.mark.gpu),
    ],
)
def test_the_gated_norm_matches_transformers(device, shape, dtype, tolerance):
    torch.manual_seed(0)
    x, gate, d_out = (torch.randn(shape).to(device, dtype) for _ in range(3))
    x[1] *= 1e-2  # so that epsilon counts
    norm = Qwen3_5RMSNormGated(shape[1], eps=1e-4).to(device, dtype)
    torch.nn.init.normal_(norm.weight)

    def results(forward, *inputs):
        out = forward(norm, *(each.requires_grad_() for each in inputs))
        return out, *torch.autograd.grad(out, (*inputs, norm.weight), d_out.to(out.dtype))

    found = results(gated_norm, x, gate)
    expected = results(type(norm.float()).forward, x.float(), gate.float())
    for own, wanted in zip(found, expected, strict=True):
        assert_close(own.float(), wanted, atol=tolerance * wanted.abs().max().item(), rtol=0)
