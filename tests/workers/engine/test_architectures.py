"""Each architecture is held against its transformers implementation, run one sample at a time."""

import inspect
import re
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ExportRequest, TrainRequest
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.engine.models import attention_adapter
from paceline.workers.engine.models.attention import AttentionLayout, tree_masks
from paceline.workers.engine.models.probing import PACKED_ARCHITECTURES
from paceline.workers.engine.models.transformers_decoder import RowMetadata, _apply_liger
from paceline.workers.engine.packing.rows import Segment
from paceline.workers.hf.shape import TORCHTITAN_ARCHITECTURES, ModelShape
from tests.tiny import PACKED_MODELS, UNLISTED_MODELS, VARIANTS, make_model, save_model
from tests.tiny_published import MULTIMODAL
from tests.tiny_vision import VLMS
from tests.workers import reference
from tests.workers.batches import batch_of, engine_setup, random_batch
from tests.workers.engine.test_layouts import SPEC, assert_matches_transformers, passes
from tests.workers.engine.test_trainer import batch_at, make_trainer

pytestmark = pytest.mark.usefixtures("one_rank")
LISTED = [*TORCHTITAN_ARCHITECTURES, *PACKED_MODELS]
LOSS = PolicyGradientLoss(SPEC, 0)


def exported(folder, target, precision="float32", settings=None):
    """Takes one step; returns the scores that the export must give."""
    trainer = make_trainer(folder, **settings or {})
    trainer.train(TrainRequest(step=1, lr=0.01), batch_at(1))
    trainer.export(ExportRequest(folder=target, precision=precision))
    shutil.copy(folder / "config.json", target)
    return trainer.engine.score(batch_at(2)).logprob


@pytest.mark.parametrize("architecture", [*LISTED, *UNLISTED_MODELS])
def test_logprobs_and_gradients_match_on_one_rank_and_under_fsdp(tiny, two_ranks, architecture):
    folder, batch = tiny(architecture), random_batch(groups=3)
    alone = passes(folder, batch, LOSS, {"token_budget": 64}, ParallelSpec())
    shared = two_ranks.run(passes, folder, batch, LOSS, {"checkpointing": "full"}, ParallelSpec(fsdp=2))
    copied = two_ranks.run(passes, folder, batch, LOSS, {}, ParallelSpec(replicate=2))
    assert_matches_transformers([alone, *shared, *copied], folder, batch)


@pytest.mark.parametrize("architecture", [*LISTED, *UNLISTED_MODELS])
def test_the_export_has_the_checkpoints_names_and_loads_as_the_trained_model(tiny, tmp_path, architecture):
    scores = exported(tiny(architecture), tmp_path)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny(architecture), tmp_path))
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    model, problems = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values())
    assert_close(scores, reference.scores(model, batch_at(2))[0], atol=1e-4, rtol=0)
    assert (scores - reference.scores(reference.load(tiny(architecture)), batch_at(2))[0]).abs().mean() > 0.01


@pytest.mark.parametrize("checkpointing", ["selective", pytest.param("none", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", [*LISTED, "falcon_h1"])
def test_the_triton_kernels_give_the_same(tiny, device, architecture, checkpointing):
    if device == "cpu" and architecture not in (
        "mistral",
        "gemma2",
        "gpt_oss",
        "deepseek_v3",
        "qwen3_5_text",
    ):
        pytest.skip("Triton's interpreter is slow, and these five use all that the kernels can do")
    batch = random_batch(groups=1, prompt=(6, 6))
    settings = {"kernels": "triton", "checkpointing": checkpointing}
    with patch.dict(
        vars(inspect.getmodule(reference.load(tiny(architecture))))
    ):  # Liger replaces its rotation.
        result = passes(tiny(architecture), batch, LOSS, settings, ParallelSpec())
    assert_matches_transformers(
        [result], tiny(architecture), batch, tolerance=1e-4 if device == "cpu" else 1e-2
    )


@pytest.mark.parametrize("architecture", ["mistral", "qwen2", "gemma2", "gemma3_text", "cohere2", "gpt_oss"])
def test_completions_of_a_shared_prompt_equal_themselves_alone_under_a_window_of_4(tiny, architecture):
    batch = batch_of(([11, 12, 13, 14, 15, 16], [[20, 21, 22], [30], [40, 41, 42, 43, 44]]))
    engine = Engine(engine_setup(tiny(architecture)), trainable=False)
    expected, _ = reference.scores(reference.load(tiny(architecture)), batch)
    assert_close(engine.score(batch).logprob, expected, atol=1e-4, rtol=0)
    assert (
        expected - reference.scores(make_model(architecture, sliding_window=99), batch)[0]
    ).abs().max() > 0.01


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("falcon_h1", "packed sequences differ from each alone"),
        ("gptj", "its attention cannot be replaced"),
        ("phi", None),
        ("gpt_neox", None),
        ("stablelm", "its layers do not pass the row's layout on to their attention"),
        ("gpt2", None),
    ],
)
def test_an_unlisted_architecture_is_packed_only_if_the_probe_allows(tiny, architecture, reason, precision):
    engine = Engine(engine_setup(tiny(architecture), precision=precision), trainable=True)
    done = engine.backward(random_batch(groups=1, size=4, prompt=(10, 10), completion=(3, 3)), LOSS)
    assert (engine.why_unpacked, done.tokens) == (reason, 4 * 12 if reason else 10 + 4 * 2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", [*PACKED_MODELS, *VLMS])
def test_a_listed_architecture_passes_the_probe(tiny, architecture, precision):
    assert Engine(engine_setup(tiny(architecture), precision=precision), trainable=False).why_unpacked is None


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_values_that_are_wider_than_keys_are_packed_and_right(tmp_path, device, kernels):
    folder, batch = save_model(tmp_path, "deepseek_v3", v_head_dim=64), random_batch(groups=1, prompt=(6, 6))
    assert Engine(engine_setup(folder), trainable=False).why_unpacked is None
    result = passes(folder, batch, LOSS, {"kernels": kernels}, ParallelSpec())
    assert_matches_transformers([result], folder, batch, tolerance=1e-4 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_listed_architecture_whose_packed_attention_is_wrong_runs_on_its_own(tiny, monkeypatch, precision):
    monkeypatch.setattr(attention_adapter, "packed_attention", lambda q, *_: torch.zeros_like(q))
    engine = Engine(engine_setup(tiny("deepseek_v3"), precision=precision), trainable=False)
    assert engine.why_unpacked == "packed sequences differ from each alone"


def test_a_window_that_only_the_mask_holds_is_kept_also_under_fsdp(two_ranks, tmp_path):
    """The adapter raises in the second layer, in the middle of the probe's pass."""
    kinds = ["full_attention", "sliding_attention"]
    folder, batch = save_model(tmp_path, "smollm3", sliding_window=4, layer_types=kinds), random_batch()
    assert "a window that only its mask holds" in Engine(engine_setup(folder), trainable=False).why_unpacked
    results = two_ranks.run(passes, folder, batch, LOSS, {"checkpointing": "full"}, ParallelSpec(fsdp=2))
    assert_matches_transformers(results, folder, batch)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"row": None}, "do not pass the row's layout"),
        ({"attention_mask": torch.zeros(1, 1, 5, 5)}, "a mask of its own"),
        ({"is_causal": False}, "no causal order"),
        ({"module": SimpleNamespace(is_causal=False)}, "no causal order"),
        ({"dropout": 0.1}, "dropout"),
        ({"position_bias": torch.zeros(1, 4, 5, 5)}, "position_bias"),
        ({"indices": torch.zeros(1, 5, 2)}, "indices"),
        ({"s_aux": torch.zeros(4, 2)}, "sinks"),
        (dict.fromkeys(("key", "value"), torch.zeros(1, 2, 7, 8)), "other queries or keys"),
        (dict.fromkeys(("key", "value"), torch.zeros(1, 3, 5, 8)), "other queries or keys"),
        ({"query": torch.zeros(2, 4, 5, 8)}, "other queries or keys"),
    ],
)
def test_the_adapter_raises_on_what_it_does_not_compute(changes, reason):
    layout = AttentionLayout(tree_masks([Segment(0, 5, None)], "cpu"), torch.arange(5))
    keys = torch.ones(1, 2, 5, 8)
    call = {"module": None, "query": torch.ones(1, 4, 5, 8), "key": keys, "value": keys}
    call |= {"attention_mask": None, "row": RowMetadata(layout), "position_bias": None}
    assert_close(attention_adapter.attention_forward(**call)[0], torch.ones(1, 5, 4, 8))
    with pytest.raises(attention_adapter.UnsupportedAttention, match=reason):
        attention_adapter.attention_forward(**call | changes)


def test_an_architecture_that_loses_its_causal_mask_under_fused_attention_runs_eagerly(tmp_path, monkeypatch):
    monkeypatch.setitem(UNLISTED_MODELS, "doge", {"head_dim": 16})
    folder, batch = save_model(tmp_path, "doge"), random_batch(groups=1)
    expected, _ = reference.scores(reference.load(folder), batch)
    scores = Engine(engine_setup(folder), trainable=False).score(batch)
    assert_close(scores.logprob, expected * batch.tokens.loss_mask, atol=1e-4, rtol=0)


def test_an_architecture_that_attends_to_later_tokens_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(UNLISTED_MODELS, "cpmant", {"dim_head": 16, "dim_ff": 96})
    with pytest.raises(BadInput, match="'cpmant' model attends to later tokens"):
        Engine(engine_setup(save_model(tmp_path, "cpmant")), trainable=False)


@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_a_config_that_turns_the_causal_mask_off_is_refused(architecture):
    with pytest.raises(BadInput, match="attention in both directions"):
        ModelShape.of(AutoConfig.for_model(architecture, is_causal=False))


def test_a_llama_that_torchtitan_cannot_build_runs_on_transformers(tmp_path):
    folder, batch = save_model(tmp_path, "llama", hidden_act="gelu"), random_batch()
    assert not ModelShape.of(AutoConfig.from_pretrained(folder)).on_torchtitan
    assert_matches_transformers([passes(folder, batch, LOSS, {}, ParallelSpec())], folder, batch)


@pytest.mark.parametrize(
    ("architecture", "changes", "replaced"),
    [
        ("llama", {"hidden_act": "gelu"}, {"rope"}),
        ("gemma2", {}, {"mlp", "rope"}),
        ("gemma2", {"hidden_activation": "relu"}, {"rope"}),
        ("phi3", {"partial_rotary_factor": 0.5}, {"mlp"}),
    ],
)
def test_liger_replaces_only_layers_that_compute_the_same(tmp_path, architecture, changes, replaced):
    model = make_model(architecture, **changes)
    code = vars(inspect.getmodule(model))
    with patch.dict(code):
        _apply_liger(model, ModelShape.of(model.config), engine_setup(tmp_path))
        layers = {"mlp": model.model.layers[0].mlp.forward, "rope": code["apply_rotary_pos_emb"]}
        assert not any("liger" in kind.__module__ for kind in code.values() if isinstance(kind, type))
    assert {name for name, layer in layers.items() if "liger" in layer.__module__} == replaced


def test_stacked_experts_are_split_over_more_ranks_than_there_are_experts(on, tmp_path):
    for architecture in ("mixtral", "gpt_oss"):
        folder, batch = save_model(tmp_path / architecture, architecture, num_local_experts=2), random_batch()
        assert_matches_transformers(on("fsdp=4", passes, folder, batch, LOSS, {}), folder, batch)


def test_logits_that_the_head_cannot_reproduce_are_refused(tiny, monkeypatch):
    kind = type(make_model("phi"))
    forward = kind.forward

    def shifted(self, **inputs):
        output = forward(self, **inputs)
        output.logits = output.logits.relu()
        return output

    monkeypatch.setattr(kind, "forward", shifted)
    with pytest.raises(BadInput, match="'phi' model changes its logits"):
        Engine(engine_setup(tiny("phi")), trainable=False)


@pytest.mark.parametrize(
    ("architecture", "kept", "layout"),
    [
        ("qwen3_moe", "mlp.gate.weight", {"expert": 2}),
        ("deepseek_v3", "e_score_correction_bias", {"fsdp": 2}),
    ],
)
def test_what_a_checkpoint_keeps_in_float32_is_exported_so(
    tiny, two_ranks, tmp_path, architecture, kept, layout
):
    folder, target = shutil.copytree(tiny(architecture), tmp_path / "base"), tmp_path / "export"
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: x if name.endswith(kept) else x.bfloat16() for name, x in weights.items()},
        folder / "model.safetensors",
    )
    target.mkdir()
    two_ranks.run(
        exported, folder, target, "bfloat16", {"precision": "bfloat16", "parallel": ParallelSpec(**layout)}
    )
    after = load_file(target / "model.safetensors")
    assert {name for name, x in after.items() if x.dtype == torch.float32} == {
        name for name in weights if name.endswith(kept)
    }
    assert all(not torch.equal(x, x.bfloat16().float()) for name, x in after.items() if name.endswith(kept))


def test_the_manuals_table_lists_what_these_tests_cover(pytestconfig):
    rows = re.findall(
        r"^\| (`.*?`) \| (torchtitan|transformers)\b",
        (pytestconfig.rootpath / "docs/models.md").read_text(),
        re.M,
    )
    listed = {
        engine: {name for names, own in rows if own == engine for name in re.findall(r"`(\w+)`", names)}
        for _, engine in rows
    }
    assert listed == {
        "torchtitan": set(TORCHTITAN_ARCHITECTURES),
        "transformers": {*PACKED_MODELS, *VLMS, *UNLISTED_MODELS, *(each[0] for each in MULTIMODAL.values())},
    }
    assert set(PACKED_ARCHITECTURES) == {*PACKED_MODELS, *VLMS, "gemma3", "mistral3"}
    assert {settings["model_type"] for settings in VARIANTS.values()} == set(TORCHTITAN_ARCHITECTURES)
