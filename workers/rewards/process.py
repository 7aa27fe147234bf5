"""Users' code, such as rewards, agents and tools, runs in a child process that can be killed.

`UserProcess` is the parent's end, and the functions below it are the child's. They exchange pickles, each
after its length.
"""

import asyncio
import itertools
import json
import pickle
import re
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from paceline.protocol.errors import BadInput
from paceline.workers.rewards.calls import Outcome

_LENGTH_BYTES = 8
Loaded = TypeVar("Loaded")
_WATCHDOG = str(Path(__file__).with_name("watchdog.py"))
_WORKERS = re.escape(str(Path(__file__).parents[1]))
_CALLER_FRAME = re.compile(f'  File "{_WORKERS}/(?:rewards/function.py|episodes/)')


class ProcessLost(Exception):
    """The process has ended, or was ended, without answering. `outcome` says why."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class UserProcess:
    def __init__(self, launch: Callable[[int, int], subprocess.Popen[bytes] | None]) -> None:
        """`launch` hands the other ends of the channel and the status socket to a watchdog."""
        (self._socket, channel), (self._status_socket, status_socket) = (
            socket.socketpair(),
            socket.socketpair(),
        )
        self._status_socket.setblocking(False)
        with channel, status_socket:
            self._launcher = launch(channel.fileno(), status_socket.fileno())
        self._keys = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None  # The loop holds its tasks only weakly.
        self._shutdown: asyncio.Task[Outcome] | None = None

    @classmethod
    def spawn(cls, server: str, memory_gib: float) -> Self:
        """Starts a new interpreter. `server` is the module whose `serve` runs in it."""

        def launch(channel: int, status_socket: int) -> subprocess.Popen[bytes]:
            arguments = json.dumps([channel, status_socket, server, memory_gib, sys.path])
            return subprocess.Popen(
                [sys.executable, "-P", "-u", _WATCHDOG, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[channel, status_socket],
                start_new_session=True,  # Ctrl-C is for the pool's owner.
            )

        return cls(launch)

    def fork(self) -> "UserProcess":
        """Asks this process for a copy of itself. It must be a fork server that has loaded."""

        def launch(channel: int, status_socket: int) -> None:
            socket.send_fds(self._socket, [b"f"], [channel, status_socket])

        return UserProcess(launch)

    @property
    def is_usable(self) -> bool:
        return self._shutdown is None

    @property
    def is_gone(self) -> bool:
        return self._shutdown is not None and self._shutdown.done()

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    async def load(self, load: Any, what: str, seconds: float) -> Any:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(framed(load))
        try:
            async with asyncio.timeout(seconds):
                reply = await receive_message(reader)
        except TimeoutError:
            reply = f"{what} did not load within {seconds:g} s\n{(await self.end()).traceback or ''}"
        except (EOFError, OSError):
            outcome = await self.end()
            reply = f"loading {what} {outcome.error}\n{outcome.traceback or ''}"
        if isinstance(reply, str):
            await self.end()
            raise BadInput(reply.rstrip())
        self._listening = asyncio.create_task(self._listen(reader))
        return reply

    async def call(self, request: Any, seconds: float, grace: float = 0) -> Any:
        """`grace` lets the process report its own timeout."""
        if self._writer is None or self._writer.is_closing() or not self.is_usable:
            raise ProcessLost(await self.end())
        key = next(self._keys)
        self._writer.write(framed((key, request)))
        reply = self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            # In two halves, so that one stall of this process cannot use the time up with the reply unread.
            for _ in range(2):
                if not reply.done():
                    await asyncio.wait([reply], timeout=(seconds + grace) / 2)
        finally:
            del self._waiting[key]
        if not reply.done():
            raise ProcessLost(Outcome.of_timeout(seconds, (await self.end()).traceback))
        if (answer := reply.result()) is None:
            raise ProcessLost(await self.end())
        return answer

    def end(self) -> "asyncio.Future[Outcome]":
        """The future is done when the process and all that it started are gone."""
        if self._shutdown is None:
            self._shutdown = asyncio.create_task(self._end())
        return asyncio.shield(self._shutdown)

    async def _end(self) -> Outcome:
        report = b""
        with self._status_socket, suppress(OSError):
            self._status_socket.shutdown(socket.SHUT_WR)
            while part := await asyncio.get_running_loop().sock_recv(self._status_socket, 2**16):
                report += part
        if self._launcher:
            await asyncio.to_thread(self._launcher.wait)
        if self._writer:
            self._writer.transport.abort()
        else:
            self._socket.close()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(None)
        stack, _, exit_reason = report.decode(errors="replace").rpartition("\n")
        if not exit_reason:
            return Outcome(error="lost its process", is_at_fault=False)
        return Outcome(error=exit_reason, traceback=_user_frames(stack) or None)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                key, answer = await receive_message(reader)
                if (reply := self._waiting.get(key)) and not reply.done():
                    reply.set_result(answer)
        self.end()


def _user_frames(stack: str) -> str:
    """faulthandler lists the latest call first, so ours come after the user's."""
    return _CALLER_FRAME.split(stack)[0].strip()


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


def framed(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read_message(file: IO[bytes]) -> Any:
    """Raises `EOFError` when the other side has gone, like `receive_message`."""
    return pickle.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES))))


async def receive_message(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))
