"""The pixels of drawn rows. Each row's are decoded once, beside the loop, for all samples and roles."""

import asyncio
from collections.abc import Sequence

from protocol.visuals import Visual
from services.data.prompt_set import Prompt
from services.media.viewer import Viewer


async def view(viewer: Viewer | None, prompts: Sequence[Prompt]) -> list[list[Visual]]:
    if viewer is None:
        return [[] for _ in prompts]
    return await asyncio.gather(
        *(asyncio.to_thread(viewer.visuals, each.media, each.where) for each in prompts)
    )
