"""Ranks find each other through a TCP store."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from paceline.protocol.messages import Address, Rendezvous


def open_store(host: str) -> tuple[dist.TCPStore, Address]:
    """Opens a store that lives as long as the returned object.

    We bind its socket ourselves: torch would listen on every interface, and a port that is chosen
    first and bound later can be taken by another job in between.
    """
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    address = Address(host=host, port=listener.getsockname()[1])
    store = dist.TCPStore(
        host, address.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, address


def connect_store(address: Address, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(address.host, address.port, is_master=False, timeout=timedelta(seconds=timeout))


def join_process_group(rendezvous: Rendezvous) -> None:
    if rendezvous.device == "cuda":
        torch.cuda.set_device(0)  # Each rank sees only its own GPU.
    timeout = timedelta(seconds=rendezvous.timeout)
    # Later groups, such as a mesh's axes and the save's, take these and not their parent's.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if rendezvous.device == "cuda" else "gloo",
        store=connect_store(rendezvous.address, rendezvous.timeout),
        rank=rendezvous.rank,
        world_size=rendezvous.ranks,
        timeout=timeout,
    )
