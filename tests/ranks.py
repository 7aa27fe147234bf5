"""Many tests share these real process groups."""

import multiprocessing
import os
import traceback
import uuid
from multiprocessing.connection import wait

import torch

from paceline.protocol.messages import Rendezvous
from paceline.workers.runtime.rendezvous import join_process_group, open_store

DEADLINE = 300


def join(address, device, rank, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    join_process_group(Rendezvous(address=address, device=device, rank=rank, ranks=ranks, timeout=DEADLINE))


class Ranks:
    def __init__(self, count, device):
        self._count, self._device = count, device
        self._spawn()

    def _spawn(self):
        count, device = self._count, self._device
        self._store, address = open_store("127.0.0.1")
        # The preloaded modules ask for a GPU, after which no fork can use it.
        context = multiprocessing.get_context("spawn" if device == "cuda" else "forkserver")
        context.set_forkserver_preload(["tests.rank_imports"])
        self._pipes, far_ends = zip(*(context.Pipe() for _ in range(count)), strict=True)
        self._processes = [
            context.Process(target=_serve, args=(pipe, address, device, rank, count), daemon=True)
            for rank, pipe in enumerate(far_ends)
        ]
        for process in self._processes:
            process.start()

    def start(self, function, *args):
        if not self._pipes:
            self._spawn()
        for pipe in self._pipes:
            pipe.send((function, args))

    def results(self):
        replies = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            ready = wait(waiting, DEADLINE)
            pipe = (ready or waiting)[0]
            failure, replies[pipe] = pipe.recv() if ready else ("a rank hangs", None)
            if failure:  # Its peers may wait in a collective, and would spoil every later test.
                self.close()
                self._pipes = ()
                raise AssertionError(failure)
        return [replies[pipe] for pipe in self._pipes]

    def run(self, function, *args):
        self.start(function, *args)
        return self.results()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, address, device, rank, ranks):
    os.environ["NCCL_HOSTID"] = uuid.uuid4().hex  # lets ranks share one GPU
    torch.set_num_threads(1)
    join(address, device, rank, ranks)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
