"""Inside a process that runs users' code. Rewards run on its main thread, where alarm-based timeouts work."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from paceline.protocol.errors import BadInput
from paceline.workers.rewards.calls import Call, Load, Outcome
from paceline.workers.rewards.function import load_rewards
from paceline.workers.rewards.wire import framed, read_message, receive_message

Loaded = TypeVar("Loaded")


def serve(channel: socket.socket) -> None:
    """Scores until the pool hangs up."""
    with channel.makefile("rb") as incoming:
        load: Load = read_message(incoming)
        functions = load_or_refuse(channel, lambda: load_rewards(load.rewards, load.context))
        channel.sendall(framed([function.traits for function in functions]))

        async def answer(call: Call) -> list[Outcome]:
            return await functions[call.reward].call_async(call.group)

        if load.overlaps:
            asyncio.run(serve_together(channel, answer))
            return
        while True:
            key, call = read_message(incoming)
            channel.sendall(framed((key, functions[call.reward].call(call.group))))


def load_or_refuse(channel: socket.socket, load: Callable[[], Loaded]) -> Loaded:
    """If the code cannot be loaded, the owner is told why, and the conversation ends."""
    try:
        return load()
    except BadInput as error:
        channel.sendall(framed(str(error)))
        raise EOFError from None


async def serve_together(channel: socket.socket, answer: Callable[[Any], Awaitable[Any]]) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    running: set[asyncio.Task[None]] = set()

    async def reply(key: int, request: Any) -> None:
        writer.write(framed((key, await answer(request))))

    while True:
        running.add(task := asyncio.create_task(reply(*await receive_message(reader))))
        task.add_done_callback(running.discard)
