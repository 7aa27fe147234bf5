"""A transformers model is built from its config here, with only the weights that a job uses."""

import copy
from typing import Any

import torch

from paceline.workers.hf.vision.architectures import VLM_ARCHITECTURES


def is_multimodal(config: Any) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def is_language_model_only(config: Any) -> bool:
    """A multimodal model that is no listed VLM reads text alone. Its other parts are never loaded."""
    return is_multimodal(config) and config.model_type not in VLM_ARCHITECTURES


def auto_model(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def from_config(config: Any, **options: Any) -> Any:
    """A multimodal model keeps its class and its tensors' names, which exports and adapters need."""
    model = auto_model(config).from_config(config, trust_remote_code=False, **options)
    if is_language_model_only(config):
        used = {*model.get_decoder().modules(), model.get_output_embeddings()}
        for module in set(model.modules()) - used:
            module._parameters.update(dict.fromkeys(module._parameters))
            module._buffers.update(dict.fromkeys(module._buffers))
    return model


def skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return from_config(copy.deepcopy(config))
