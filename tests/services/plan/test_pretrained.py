import json
import logging
import os
import shutil

import httpx
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ModelSource
from paceline.services.plan.pretrained import open_pretrained
from paceline.services.run import format_1
from paceline.workers.hf import file_digests
from paceline.workers.hf.files import model_folder
from tests.tiny import EOS, PACKED_MODELS, UNLISTED_MODELS, VARIANTS, make_model

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "0123abc")


def opened(name):
    return open_pretrained(ModelSource(name=str(name)))


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, changes):
    weights = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in weights.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("variant", [*VARIANTS, *PACKED_MODELS, *UNLISTED_MODELS])
def test_every_supported_variant_opens_with_its_true_size(tiny, variant):
    model = opened(tiny(variant))
    assert (model.shape.parameters, model.stop_ids) == (make_model(variant).num_parameters(), [EOS])


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny, folder):
    (folder / "model.safetensors").unlink()
    make_model("llama-tied").save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert opened(folder).fingerprint == opened(tiny()).fingerprint != opened(tiny(seed=1)).fingerprint


@pytest.mark.parametrize(
    ("variant", "start"), [("llama-biased", "67c46f9cff19"), ("qwen3-tied", "ee402b7a0864")]
)
def test_fingerprints_in_stored_checkpoints_still_match(tiny, variant, start):
    assert format_1.model_fingerprint(opened(tiny(variant))).startswith(start)


def test_the_fingerprint_covers_the_last_value_and_every_setting_but_not_their_spelling(folder):
    first = opened(folder).fingerprint
    change_json(folder / "config.json", transformers_version="1.0")
    assert opened(folder).fingerprint == first
    change_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    second = opened(folder).fingerprint
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    embedding[-1, -1] += 1
    change_weights(folder, {"model.embed_tokens.weight": embedding})
    assert len({first, second, opened(folder).fingerprint}) == 3


def test_a_load_takes_only_the_files_that_the_job_started_with(tiny, folder):
    source = opened(folder).source
    (folder / "model.safetensors").touch()
    assert model_folder(source) == folder
    kept = shutil.copytree(folder, folder.with_name(f"{folder.name}-step-000004"))
    shutil.copy(tiny(seed=1) / "model.safetensors", folder)
    assert model_folder(source) == kept
    (kept / "model.safetensors").write_bytes(b"half")
    with pytest.raises(
        BadInput, match=r"0123abc/model\.safetensors is not the file that the job started with"
    ):
        model_folder(source)


def test_large_weights_are_read_once_and_again_when_they_change(folder, tmp_path, monkeypatch):
    reads, read = [], file_digests._tensors_digest
    monkeypatch.setattr(file_digests, "_tensors_digest", lambda path: reads.append(path) or read(path))
    monkeypatch.setattr(file_digests, "CACHED_FROM_BYTES", 1000)
    monkeypatch.setattr(file_digests, "_SETTLED_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first = opened(folder)
    assert opened(folder).fingerprint == first.fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))  # as on a node with no usable cache
    model_folder(first.source)
    assert len(reads) == 1
    assert opened(folder).fingerprint == first.fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = (weights := folder / "model.safetensors").stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(folder).fingerprint != first.fingerprint


def test_a_missing_expert_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    change_weights(folder, {"model.layers.1.block_sparse_moe.experts.2.w3.weight": None})
    with pytest.raises(BadInput, match=r"layers\.1\.mlp\.experts\.gate_up_proj is 7 matrices"):
        opened(folder)


def test_stop_tokens_come_from_the_generation_config_and_the_tokenizer(folder):
    change_json(folder / "generation_config.json", eos_token_id=[9, 5])
    assert opened(folder).stop_ids == [EOS, 5, 9]


def test_stop_tokens_outside_the_vocabulary_are_dropped(folder):
    change_json(folder / "generation_config.json", eos_token_id=[-1, 5, 50256])
    assert opened(folder).stop_ids == [EOS, 5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "homemade"}, "is of type 'homemade', which transformers does not have"),
        ({"model_type": "t5"}, "a 't5' model is no causal language model"),
        ({"model_type": "bert"}, "attention in both directions"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10.0}}, "'dynamic' rope"),
        ({"hidden_size": "wide"}, "cannot read the config"),
        ({"vocab_size": 50}, "has 50 embeddings for 99 tokens"),
        ({"num_hidden_layers": 1}, "should be absent"),
        ({"intermediate_size": 32}, "does not match its config"),
        ({"tie_word_embeddings": False}, "lm_head.weight is absent"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused(folder, changes, message):
    change_json(folder / "config.json", **changes)
    with pytest.raises(BadInput, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "has no config.json"),
        ("tokenizer*", "tokenizer"),
        ("tokenizer.json", "tokenizer"),
        ("model.safetensors", "no readable safetensors weights"),
    ],
)
def test_a_missing_file_is_refused(folder, pattern, message):
    for path in folder.glob(pattern):
        path.unlink()
    with pytest.raises(BadInput, match=message):
        opened(folder)


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "Qwen2Tokenizer"])
def test_a_tokenizer_config_without_its_vocabulary_is_refused(folder, kind):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    with pytest.raises(BadInput, match="tokenizer"):
        opened(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_half_copied_file_is_refused(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(BadInput, match=r"cannot read|no readable"):
        opened(folder)


def test_a_tied_model_may_store_its_head_only_as_a_copy(folder):
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    change_weights(folder, {"lm_head.weight": embedding, "model.rotary_emb.inv_freq": torch.ones(4)})
    assert opened(folder).shape.tied
    change_weights(folder, {"lm_head.weight": embedding + 1})
    with pytest.raises(BadInput, match="stores its own lm_head"):
        opened(folder)


def test_a_missing_tensor_is_named(folder):
    change_weights(folder, {NORM: None})
    with pytest.raises(BadInput, match=f"{NORM} is absent"):
        opened(folder)


def test_a_hub_model_is_pinned_and_its_weights_wait_for_the_config_check(folder, monkeypatch):
    calls = []

    def download(name, revision, allow_patterns, **_):
        calls.append((revision, any("safetensors" in pattern for pattern in allow_patterns)))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert opened("org/model").source.revision == "0123abc"
    change_json(folder / "config.json", model_type="t5")
    with pytest.raises(BadInput, match="t5"):
        opened("org/model")
    assert calls == [(None, False), ("0123abc", True), (None, False)]


def test_a_model_that_transformers_cached_opens_offline(tiny, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--org--model", "a" * 40
    shutil.copytree(tiny(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert opened("org/model").source.revision == commit
    with pytest.raises(BadInput, match="offline mode"):
        open_pretrained(ModelSource(name="org/model", revision="b" * 40))


def test_a_cache_without_weights_does_not_hide_why_they_were_not_fetched(tiny, tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = tmp_path / "models--org--model" / "snapshots" / commit
    shutil.copytree(tiny(), snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    source = ModelSource(name="org/model", revision=commit)
    assert open_pretrained(source, with_weights=False).folder == snapshot
    with pytest.raises(BadInput, match="offline mode"):
        open_pretrained(source)


def test_a_mirror_that_cannot_list_a_branch_gives_the_commit_that_it_serves(folder, monkeypatch):
    def download(name, revision, **_):
        if revision != folder.name:
            reply = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/tree"))
            raise HfHubHTTPError("404 Not Found", response=reply)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, revision: folder / file)
    assert opened("org/model").source.revision == folder.name


def test_a_download_takes_named_templates_and_the_shards_of_the_index(tmp_path, monkeypatch):
    wanted = {
        "model.safetensors.index.json",
        "part-1.safetensors",
        "additional_chat_templates/tool_use.jinja",
    }
    others = {"consolidated.safetensors", "onnx/config.json", "models/old.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part-1.safetensors"}}')
    taken = set()

    def download(name, revision, **patterns):
        taken.update(filter_repo_objects(wanted | others, **patterns))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model_folder(ModelSource(name="org/model"))
    assert taken == wanted


def test_a_hub_failure_is_one_line(monkeypatch):
    def download(*_, **__):
        raise RuntimeError("\n404 Client Error\n\nA page of advice")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(BadInput, match=r"is no folder, and the Hugging Face Hub says: 404 Client Error$"):
        opened("org/model")


def test_transformers_warns_of_a_models_own_pad_id_and_not_of_its_default(tiny, caplog, monkeypatch):
    folder, logger = tiny("idefics3"), logging.getLogger("transformers.configuration_utils")
    monkeypatch.setattr(logger, "filters", [])
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    logger.warning_once.cache_clear()
    caplog.clear()
    opened(folder)
    assert "pad_token_id" not in caplog.text
    transformers.LlamaConfig(pad_token_id=-1)
    assert "pad_token_id" in caplog.text
