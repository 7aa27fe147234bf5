import asyncio
import textwrap
import uuid

from paceline.protocol.episodes import Action, EnvironmentSetup, EpisodeStart, ToolCall
from paceline.protocol.messages import Row
from paceline.workers.episodes.pool import EpisodePool


def setup_of(folder, source, *tools, environment=None, seconds=60, **others):
    (file := folder / "mine.py").write_text(textwrap.dedent(source))
    named = [f"{file}:{tool}" for tool in tools]
    environment = environment and f"{file}:{environment}"
    return EnvironmentSetup(tools=named, environment=environment, seconds=seconds, **others)


def in_pool(setup, scenario):
    async def run():
        pool = EpisodePool(setup)
        try:
            await pool.start()
            return await scenario(pool)
        finally:
            await pool.close()

    return asyncio.run(run())


def call(name, /, **arguments):
    return ToolCall(name=name, arguments=arguments)


async def episode(pool, *turns, **columns):
    """A turn is text, or a list of calls. Returns the results of the beginning, each turn and the end."""
    name = uuid.uuid4().hex
    results = [await pool.begin(EpisodeStart(episode=name, row=Row(prompt="Go.", columns=columns), seed=5))]
    for turn in turns:
        text, calls = (turn, []) if isinstance(turn, str) else ("", turn)
        results.append(await pool.step(Action(episode=name, text=text, calls=calls)))
    return [*results, await pool.end(name)]


def texts(result):
    return [turn["content"] for turn in result.turns]
