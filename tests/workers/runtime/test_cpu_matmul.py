import itertools

import pytest
import torch

from paceline.workers.runtime.cpu_matmul import multiply_with_onednn

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "sliced": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, ::2],
    "offset": lambda rows, columns: torch.randn(rows + 3, columns)[3:],
    "expanded": lambda rows, columns: torch.randn(1, columns).expand(rows, columns),
}


@pytest.fixture
def replaced(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    library = multiply_with_onednn.__wrapped__()
    yield
    library._destroy()


def calls_onednn(product, *factors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        product(*factors)
    return any("mkldnn" in event.name for event in profile.events())


@pytest.mark.parametrize(
    "sizes", [(200, 193, 257), (1, 256, 192), (256, 1, 192), (256, 192, 1), (200, 0, 200)]
)
def test_products_and_gradients_are_those_of_float64_in_any_layout(replaced, sizes):
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        factors = first(*sizes[:2]).requires_grad_(), second(*sizes[1:]).requires_grad_()
        wide = [each.detach().double().requires_grad_() for each in factors]
        weights = torch.randn(sizes[0], sizes[2])
        product, expected = torch.mm(*factors), torch.mm(*wide)
        assert product.is_contiguous()
        torch.testing.assert_close(
            [product, *torch.autograd.grad(product, factors, weights)],
            [each.float() for each in (expected, *torch.autograd.grad(expected, wide, weights.double()))],
            atol=2e-4,
            rtol=0,
        )


@pytest.mark.parametrize("scales", [{}, {"alpha": 2}, {"beta": 0.5}])
def test_a_sum_with_a_bias_or_a_matrix_is_that_of_float64(replaced, scales):
    factors = torch.randn(200, 193), torch.randn(257, 193).T
    for added in (torch.randn(257), torch.randn(514)[::2], torch.randn(200, 257), torch.randn(1)):
        expected = torch.addmm(*(each.double() for each in (added, *factors)), **scales)
        torch.testing.assert_close(
            torch.addmm(added, *factors, **scales), expected.float(), atol=4e-4, rtol=0
        )


def test_only_large_float32_products_go_to_onednn(replaced):
    large = torch.randn(256, 256)
    assert calls_onednn(torch.mm, large[:4], large)
    assert calls_onednn(torch.nn.Linear(256, 256), large)
    assert not calls_onednn(torch.mm, large[:4], large[:64].T)
    assert not calls_onednn(torch.mm, large.double(), large.double())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        large @ large[:200]


def test_other_processors_keep_the_stock_kernel(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Intel Xeon", "avx512_f": True})
    assert multiply_with_onednn.__wrapped__() is None
