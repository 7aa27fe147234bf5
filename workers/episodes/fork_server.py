"""The fork server loads a job's episode code once, and forks a process for each episode in flight.

A fork takes milliseconds and shares the loaded memory, where a new interpreter would take seconds. The server
calls none of that code, and is its forks' watchdog.
"""

import fcntl
import gc
import os
import random
import socket
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from paceline.protocol.episodes import EnvironmentSetup
from paceline.workers.episodes.loading import EpisodeCode
from paceline.workers.episodes.worker import EpisodeWorker
from paceline.workers.rewards.process import framed, load_or_refuse, read_message
from paceline.workers.rewards.watchdog import Watchdog, adopt_orphans
from paceline.workers.runtime.plugins import forget_users_modules


def serve(requests: socket.socket) -> None:
    with requests.makefile("rb") as incoming:
        setup: EnvironmentSetup = read_message(incoming)
    descriptors = _unshareable_descriptors()
    code = load_or_refuse(requests, lambda: EpisodeCode(setup))
    # A fork has no threads, and forks would garble a connection or a file's position that they shared.
    is_shareable = threading.active_count() == 1 and _unshareable_descriptors() <= descriptors
    generators = _random_generators()
    gc.freeze()  # A collection would write to every shared page.

    def serve_episodes(channel: socket.socket) -> None:
        requests.close()
        adopt_orphans()
        _reseed(generators)
        with channel.makefile("rb") as incoming:
            read_message(incoming)
        if not is_shareable:
            forget_users_modules(setup.functions)
        own = code if is_shareable else load_or_refuse(channel, lambda: EpisodeCode(setup))
        EpisodeWorker(own, setup).serve(channel)

    watchdog = Watchdog(setup.memory_gib, "rollout.episode_memory_gib", psutil.Process().memory_info().rss)
    requests.sendall(framed(None))
    while True:
        watchdog.watch(requests.fileno())
        _, ends, _, _ = socket.recv_fds(requests, 1, 2)
        if not ends:
            return
        watchdog.start(serve_episodes, *ends)


def _unshareable_descriptors() -> set[int]:
    """Processes can share a device, and a log that they append to."""
    found = set()
    for descriptor in (int(path.name) for path in Path("/dev/fd").iterdir()):
        with suppress(OSError):  # The listing's own is closed by now.
            is_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if not is_log and not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _random_generators() -> list[Any]:
    numpy_random = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy_random.BitGenerator) if numpy_random else (random.Random,)
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _reseed(generators: list[Any]) -> None:
    """Every fork would otherwise draw the same numbers."""
    for generator in generators:
        if isinstance(generator, random.Random):
            generator.seed()
        else:
            generator.state = type(generator)().state
    if torch := sys.modules.get("torch"):
        torch.seed()
