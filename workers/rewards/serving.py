"""Inside a reward process. Rewards run on its main thread, where alarm-based timeouts work."""

import asyncio
import socket
from contextlib import suppress

from protocol.errors import BadInput
from workers.rewards.calls import Call, Load
from workers.rewards.function import RewardFunction, load_rewards
from workers.rewards.wire import framed, read_message, receive_message


def serve(channel: int) -> None:
    """Until the pool hangs up."""
    pool = socket.socket(fileno=channel)
    with suppress(EOFError, ConnectionError), pool.makefile("rb") as incoming:
        load: Load = read_message(incoming)
        try:
            functions = load_rewards(load.rewards, load.context)
        except BadInput as error:
            pool.sendall(framed(str(error)))
            return
        pool.sendall(framed([function.traits for function in functions]))
        if load.overlaps:
            asyncio.run(_serve_together(pool, functions))
            return
        while True:
            call: Call = read_message(incoming)
            pool.sendall(framed((call.key, functions[call.reward].call(call.group))))


async def _serve_together(pool: socket.socket, functions: list[RewardFunction]) -> None:
    reader, writer = await asyncio.open_connection(sock=pool)
    running: set[asyncio.Task[None]] = set()

    async def answer(call: Call) -> None:
        writer.write(framed((call.key, await functions[call.reward].call_async(call.group))))

    while True:
        running.add(task := asyncio.create_task(answer(await receive_message(reader))))
        task.add_done_callback(running.discard)
