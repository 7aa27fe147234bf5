"""The gateway serves HTTP in an actor of its own, so that no agent can slow the controller.

Only the controller knows which replicas may serve, and an actor cannot call it. It therefore fetches the
turns that wait here, in batches, and brings their samples back.
"""

import asyncio
import gc
import json
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

import ray
import uvicorn

from paceline.protocol.batch import Completion
from paceline.protocol.messages import GroupRequest
from paceline.services.controller.rollout.gateway.app import GatewaySetup, make_app
from paceline.services.controller.rollout.gateway.errors import Refusal
from paceline.services.controller.rollout.gateway.session import Session, SessionStart
from paceline.services.controller.rollout.trajectory import Trajectory
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.workers.actors.logging_actor import LoggingActor

LOOPBACK = "127.0.0.1"
_FETCH_SECONDS = 1
_KEEP_ALIVE_SECONDS = 3600  # Longer than any client's, so that none sends on a connection that is closing.


class SessionEvent(NamedTuple):
    key: str  # the episode's
    number: int = 0
    turn: GroupRequest | None = None  # Without one, the episode has flooded the gateway.


class _Listener(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the process that it runs in."""
        yield


class Gateway:
    _node_ip = LOOPBACK

    async def start(self, setup: GatewaySetup) -> None:
        self._setup = setup
        self._sessions: dict[str, Session] = {}  # by key
        self._app = make_app(setup, self._sessions)
        self._encoder_for = lru_cache(maxsize=64)(self._new_encoder)
        self._events: dict[str, asyncio.Queue[SessionEvent]] = defaultdict(asyncio.Queue)  # by runner
        self._replies: dict[int, asyncio.Future[list[Completion] | None]] = {}
        self._numbers = count()
        self._urls: dict[str, str] = {}  # by host
        self._listeners: dict[_Listener, asyncio.Task[None]] = {}

    async def open(self, start: SessionStart) -> str:
        """Return the episode's base URL. It lies beyond loopback only for an agent on another node."""
        events = self._events[start.runner]
        sample = partial(self._sample, events, start.key)
        on_flood = partial(events.put_nowait, SessionEvent(start.key))
        self._sessions[start.key] = Session(start, self._setup.chat, self._encoder_for, sample, on_flood)
        host = LOOPBACK if start.agent_ip == self._node_ip else self._node_ip
        if host not in self._urls:
            self._urls[host] = self._listen(host)
        return self._urls[host]

    async def close(self, key: str) -> Trajectory:
        return await self._sessions.pop(key).close()

    async def fetch(self, runner: str) -> list[SessionEvent]:
        """The list is empty if nothing has happened for a while."""
        queue, events = self._events[runner], []
        with suppress(TimeoutError):
            async with asyncio.timeout(_FETCH_SECONDS):
                events.append(await queue.get())
        return events + [queue.get_nowait() for _ in range(queue.qsize())]

    async def answer(self, samples: dict[int, list[Completion] | None]) -> None:
        """A turn gets None if its rollout batch was given up."""
        for number, completions in samples.items():
            self._replies.pop(number).set_result(completions)

    async def stop(self) -> None:
        for listener in self._listeners:
            listener.should_exit = listener.force_exit = True
        await asyncio.gather(*self._listeners.values())

    async def _sample(
        self, events: asyncio.Queue[SessionEvent], key: str, turn: GroupRequest
    ) -> list[Completion]:
        self._replies[number := next(self._numbers)] = reply = asyncio.get_running_loop().create_future()
        events.put_nowait(SessionEvent(key, number, turn))
        if (completions := await reply) is None:
            raise Refusal(503, "The job has given up this episode.")
        return completions

    def _new_encoder(self, tools: str) -> ObservationEncoder:
        return ObservationEncoder(self._setup.chat, json.loads(tools), has_environment=False)

    def _listen(self, host: str) -> str:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        listener = _Listener(config)
        self._listeners[listener] = asyncio.create_task(listener.serve([listening]))
        name = f"[{host}]" if family == socket.AF_INET6 else host
        return f"http://{name}:{listening.getsockname()[1]}/v1"


class GatewayActor(LoggingActor, Gateway):
    async def start(self, setup: GatewaySetup) -> None:
        self._node_ip = ray.util.get_node_ip_address()
        await Gateway.start(self, setup)
        gc.freeze()  # A full collection would hold up every episode while it walks the loaded libraries.
