"""How far bfloat16's rounding moves the probe of a trained mixture of experts, and how far faults move it.

Each run rounds in its own way, as a trainer and a rollout engine do. Matrix products are taken in float32 and
then rounded, as on a GPU. It downloads 2.7 GB, and needs 8 GB of memory.
"""

from itertools import combinations
from statistics import fmean

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import print_setting, print_table
from paceline.services.plan.plan import _PROBE_TEXT
from paceline.workers.sync.verification import PROBE_TOLERANCE, mean_gap, tolerance_for, trimmed_gap

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUNS = 16


class WideProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.linear, torch.matmul):
            return function(*(each if each is None else each.float() for each in args)).bfloat16()
        return function(*args, **(kwargs or {}))


def load():
    options = {"experts_implementation": "eager", "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **options)
    for weight in model.model.layers.parameters():
        if weight.dim() > 1:  # Widening them for each product would take most of the time.
            weight.data = weight.data.float()
    return model


def score(model, ids, runs):
    embedded = model.get_input_embeddings()(ids[:-1]).float().expand(runs, -1, -1)
    with WideProducts():
        logits = model(inputs_embeds=(embedded * (1 + 2**-9 * torch.randn_like(embedded))).bfloat16()).logits
    return logits.float().log_softmax(2).gather(2, ids[1:].expand(runs, -1)[..., None])[..., 0].tolist()


def faults(model):
    """Each names some tensors and a change to them."""
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    routers, experts = [each.router.weight for each in blocks], [each.experts.down_proj for each in blocks]
    return {
        "Other RoPE frequencies": ([model.model.rotary_emb.inv_freq], lambda values: values**0.65),
        "One layer's experts shifted": (experts[12:13], lambda values: values.roll(1, 0)),
        "One router shifted": (routers[12:13], lambda values: values.roll(1, 0)),
        "All routers shifted": (routers, lambda values: values.roll(1, 0)),
        "One expert of each layer lost": ([each[:1] for each in experts], torch.zeros_like),
        "Half of the experts lost": ([each[:16] for each in experts], torch.zeros_like),
        "Logits a quarter larger": ([model.model.norm.weight], lambda values: values * 1.25),
    }


@torch.no_grad()
def main():
    print_setting("transformers")
    torch.manual_seed(0)
    model, routings = load(), []
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(_PROBE_TEXT)["input_ids"])
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda *call: routings.append(call[2][0]))
    sound = score(model, ids, RUNS)
    chosen = torch.stack(routings).sort(2).values.unflatten(1, (RUNS, -1)).unbind(1)
    flips = fmean((ours != theirs).any(2).float().mean() for ours, theirs in combinations(chosen, 2))
    noises = [trimmed_gap(*pair) for pair in combinations(sound, 2)]
    tolerance, rows = tolerance_for(fmean(noises)), []
    print(f"{flips:.1%} of routings flip; the noise is {fmean(noises):.3f}, at worst {max(noises):.3f}\n")
    for name, (tensors, change) in faults(model).items():
        kept = [tensor.clone() for tensor in tensors]
        torch._foreach_copy_(tensors, [change(tensor) for tensor in tensors])
        [wrong] = score(model, ids, 1)
        torch._foreach_copy_(tensors, kept)
        gaps = [min(gap(wrong, each) for each in sound) for gap in (trimmed_gap, mean_gap)]
        rows.append((name, *(f"{gap:.3f}" for gap in gaps)))
    print_table(
        ("Fault", f"Trimmed, at most {tolerance:.2f}", f"Mean, at most {PROBE_TOLERANCE['bfloat16']}"), rows
    )


if __name__ == "__main__":
    main()
