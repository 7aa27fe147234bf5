import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from paceline.workers.rollout.stop_strings import StopStrings
from tests.tiny import make_tokenizer
from tests.workers.rollout.rig import STOP_IDS
from tests.workers.rollout.test_architectures import PlainRig

STRINGS = ["</a>", "\n\n", "中文", "b ", "<end>a"]
WORDS = ["<", "/", "a", "b", ">", "</", "a>", ">ab"]


def byte_level():
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS, "Ġa", "Ċä"])
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core, ["Ġa", "Ċä"]


def byte_fallback():
    """As in Llama 2: a character's bytes decode only together, and the text's first space is dropped."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS, "▁a", "▁"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return core, ["▁a", "▁"]


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def vocabulary(request, tmp_path_factory):
    core, own_words = request.param()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    runs = [[tokenizer.convert_tokens_to_ids(word)] for word in [*WORDS, *own_words, "<end>"]]
    runs += [tokenizer.encode(text) for text in ("\n", "中", "文", "é")]
    return tokenizer, [*runs, [len(tokenizer) + 3]], StopStrings(folder, STRINGS)


def first_stop(tokenizer, ids, strings):
    texts = (tokenizer.decode(ids[:count]) for count in range(1, len(ids) + 1))
    return next((count for count, text in enumerate(texts, 1) if any(s in text for s in strings)), None)


@given(data=st.data(), burst=st.integers(1, 8))
def test_the_end_is_the_first_token_whose_whole_text_holds_a_string(vocabulary, data, burst):
    tokenizer, runs, stop_strings = vocabulary
    ids = [token for run in data.draw(st.lists(st.sampled_from(runs), min_size=40)) for token in run]
    ends = ((at, stop_strings.end(ids[:at], ids[at : at + burst])) for at in range(0, len(ids), burst))
    assert next((at + end for at, end in ends if end), None) == first_stop(tokenizer, ids, STRINGS)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_sample_ends_untruncated_with_the_token_that_completes_a_string(tiny, device, engine):
    rig, tokenizer = PlainRig(tiny("llama")), make_tokenizer()
    rig.stop_ids = STOP_IDS
    rig.stop_strings = ["<s>"]
    own = [a + b for a in "abcdefghijklmno" for b in "0123456789ABCDEFGHIJ"]  # the request's
    with asyncio.Runner() as runner, rig.serving(runner.run, engine, device):
        (batch,) = runner.run(rig.sample([[5, 6, 7]], seeds=range(64), tokens=20, temperature=2, stop=own))
    endings = set()
    for ids, truncated in zip(batch.completion_ids(), batch.truncated.tolist(), strict=True):
        end = first_stop(tokenizer, ids, [*rig.stop_strings, *own])
        assert end in (None, len(ids))
        assert truncated == (end is None and ids[-1] not in STOP_IDS)
        assert len(ids) == 20 or not truncated
        endings.add("cap" if truncated else "special" if ids[-1] < 3 else "two tokens")
    assert endings == {"cap", "special", "two tokens"}
