"""transformers gives logits [T, V], states [T, D] and values [T] here, one sample at a time."""

import torch
from transformers import AutoModelForSequenceClassification

from tests.tiny import EOS, make_tokenizer
from tests.workers.algorithms.samples import sequences


def logits(model, batch):
    return _before_each_token(batch, lambda ids: model(ids).logits)


def states(model, batch):
    return _before_each_token(batch, lambda ids: model.base_model(ids).last_hidden_state)


def values(classifier, batch):
    return classifier.score(states(classifier, batch))[:, 0]


def load_classifier(folder):
    """On a language model's folder, it gets a head of its own."""
    model, problems = AutoModelForSequenceClassification.from_pretrained(
        folder,
        num_labels=1,
        pad_token_id=EOS,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    if problems["missing_keys"]:
        torch.nn.init.normal_(model.score.weight, std=0.12, generator=torch.Generator().manual_seed(0))
    return model


def save_classifier(source, folder):
    load_classifier(source).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def _before_each_token(batch, forward):
    return torch.cat(
        [forward(torch.tensor([prompt + ids]))[0, len(prompt) - 1 : -1] for prompt, ids in sequences(batch)]
    )
