"""The pixels of drawn rows. Each row's are decoded once, beside the loop, for all samples and roles."""

import asyncio
from collections.abc import Sequence

from paceline.protocol.visuals import Visual
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.data.prompt_set import Prompt


async def load_visuals(
    multimodal: MultimodalProcessor | None, prompts: Sequence[Prompt]
) -> list[list[Visual]]:
    if multimodal is None:
        return [[] for _ in prompts]
    return await asyncio.gather(
        *(asyncio.to_thread(multimodal.visuals, each.media, each.where) for each in prompts)
    )
