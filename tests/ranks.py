"""Real process groups that many tests share, since each process takes seconds to import the engine."""

import multiprocessing
import os
import traceback
import uuid

import torch

from protocol.messages import Rendezvous
from workers.rendezvous import join_process_group, open_store

DEADLINE = 300


def join(address, device, rank, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    join_process_group(Rendezvous(address=address, device=device, rank=rank, ranks=ranks, timeout=DEADLINE))


class Ranks:
    def __init__(self, count, device):
        self._store, address = open_store("127.0.0.1")
        context = multiprocessing.get_context("spawn")
        self._pipes, far_ends = zip(*(context.Pipe() for _ in range(count)), strict=True)
        self._processes = [
            context.Process(target=_serve, args=(pipe, address, device, rank, count), daemon=True)
            for rank, pipe in enumerate(far_ends)
        ]
        for process in self._processes:
            process.start()

    def start(self, function, *args):
        for pipe in self._pipes:
            pipe.send((function, args))

    def results(self):
        replies = []
        for pipe in self._pipes:
            assert pipe.poll(DEADLINE), "a rank hangs"
            failure, result = pipe.recv()
            assert not failure, failure
            replies.append(result)
        return replies

    def run(self, function, *args):
        """The result of each rank."""
        self.start(function, *args)
        return self.results()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, address, device, rank, ranks):
    os.environ["NCCL_HOSTID"] = uuid.uuid4().hex  # lets ranks share one card
    torch.set_num_threads(1)
    join(address, device, rank, ranks)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
