"""Prompts with images and video are made twice: by Paceline, and by transformers' processor alone."""

import functools
import io
import random
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoProcessor

from paceline.protocol.batch import Batch
from paceline.protocol.config.data import VisionSpec
from paceline.protocol.messages import Media
from paceline.services.data.media.markers import expanded
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.workers.hf.vision.architectures import vlm_architecture_of
from tests.tiny_vision import picture


class VisualPrompt(NamedTuple):
    ids: list[int]
    visuals: list
    theirs: dict  # the processor's output


@functools.cache
def processor_of(folder):
    return MultimodalProcessor(folder, vlm_architecture_of(AutoConfig.from_pretrained(folder)), VisionSpec())


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def visual_prompt(folder, *parts, seed=0):
    """Each part is text, an image's (height, width), or a video's (frames, height, width) at 2 a second."""
    multimodal, content, media, images, videos = processor_of(folder), [], [], [], []
    for number, part in enumerate(parts, 100 * seed):
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
            continue
        kind, count = ("video", part[0]) if len(part) == 3 else ("image", 1)
        frames = [picture((number, frame), *part[-2:]) for frame in range(count)]
        content.append({"type": kind})
        media.append(Media(kind, tuple(map(png, frames)), "", kind == "video"))
        videos.append(np.stack(frames)) if kind == "video" else images.append(frames[0])
    processor = _processor(folder)
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = {"images": images} if images else {}
    if videos:
        times = [
            {"total_num_frames": len(v), "fps": 2, "frames_indices": list(range(len(v)))} for v in videos
        ]
        inputs |= {"videos": videos, "do_sample_frames": False, "video_metadata": times}
    theirs = dict(processor(text=[text], **inputs, add_special_tokens=False, return_tensors="pt"))
    marked = np.array(processor.tokenizer.encode(text, add_special_tokens=False))
    expansions = (each.ids for each in multimodal.expansions(media, "a row"))
    ids = expanded(marked, multimodal.architecture.placeholders.values(), expansions)
    return VisualPrompt(ids.tolist(), multimodal.visuals(media, "a row"), theirs)


def mixed_prompts(folder):
    """Returns prompts with text alone, one image, two, and, where the architecture takes it, video."""
    parts = [["Hi"], [(64, 64), "What?"], ["a", (64, 128), "b", (96, 32), "c"]]
    if "video" in processor_of(folder).architecture.placeholders:
        parts += [[(4, 64, 32), "Then?"], [(32, 32), "and", (2, 32, 96)]]
    return [visual_prompt(folder, *each, seed=seed) for seed, each in enumerate(parts)]


def batch_of_prompts(group_visuals, size=2):
    """The batch has all that GRPO's loss reads."""
    draw, groups = random.Random(0), []
    for each in group_visuals:
        completions = [draw.choices(range(3, 99), k=draw.randint(1, 7)) for _ in range(size)]
        groups.append(Batch.from_token_ids(each.ids, completions))
        groups[-1].attach_visuals(each.visuals)
    batch, generator = Batch.joined(groups), torch.Generator().manual_seed(0)
    tokens = batch.tokens
    tokens.advantage = batch.per_token(torch.randn(len(batch.truncated), generator=generator))
    tokens.loss_weight = tokens.loss_mask / tokens.loss_mask.sum()
    return batch


def logprobs_alone(model, group_visuals, batch, banned=(), temperature=1.0):
    """Returns log-probs [T] from transformers, one sample at a time."""
    logprobs = []
    for group, ids in zip(batch.group_of_samples(), batch.completion_ids(), strict=True):
        inputs, new = dict(group_visuals[group].theirs), torch.tensor([ids])
        inputs.pop("attention_mask"), inputs.pop("video_metadata", None)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], new], 1)
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * new], 1)
        logits = model(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1]
        logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf) / temperature
        logprobs.append(logits.log_softmax(1).gather(1, new.T)[:, 0])
    return torch.cat(logprobs)


@functools.cache
def _processor(folder):
    return AutoProcessor.from_pretrained(folder)
