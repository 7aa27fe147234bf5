"""Messages between the pool and its processes: pickles, each after its length."""

import asyncio
import pickle
from typing import IO, Any

_LENGTH_BYTES = 8


def framed(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read_message(file: IO[bytes]) -> Any:
    """Raises `EOFError` when the other side has gone, like `receive_message`."""
    return pickle.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES))))


async def receive_message(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))
