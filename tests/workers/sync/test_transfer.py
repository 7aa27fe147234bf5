from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paceline.protocol.messages import TensorSpec, UpdateGroupSetup
from paceline.workers.runtime.rendezvous import open_store
from paceline.workers.sync.abort import AbortFlag, SyncAborted
from paceline.workers.sync.buckets import BucketPlan
from paceline.workers.sync.transfer import SyncError, WeightReceiver, WeightSender

CPU = torch.device("cpu")
SHAPES = {"embedding": (50, 16), **{f"experts.{index}": (16, 9) for index in range(4)}, "norm": (7,)}


def weights(version):
    for index, (name, shape) in enumerate(SHAPES.items()):
        yield name, torch.randn(shape, generator=torch.Generator().manual_seed(100 * version + index))


@pytest.fixture(params=["gloo", "ipc"])
def update_group(request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    _store, address = open_store("127.0.0.1")
    tensors = [TensorSpec(name=name, shape=shape) for name, shape in SHAPES.items()]
    yield UpdateGroupSetup(
        address=address,
        transport=request.param,
        receivers=2,
        tensors=tensors,
        precision="float32",
        bucket_bytes=1,
        probe_ids=[1, 2],
        timeout=20,
    )


def connect(update_group, threads):
    receivers = [
        threads.submit(WeightReceiver, update_group, CPU, index, SHAPES)
        for index in range(update_group.receivers)
    ]
    return WeightSender(update_group, CPU, rank=0), [receiver.result() for receiver in receivers]


def receive(receiver):
    model = {name: torch.full(shape, torch.nan) for name, shape in SHAPES.items()}
    for tensors in receiver.receive():
        for name, tensor in tensors:
            model[name].copy_(tensor)
    return model


def test_every_tensor_reaches_every_receiver_through_reused_buckets(update_group):
    update_group = update_group.model_copy(
        update={"tensors": update_group.tensors[1:3] + update_group.tensors[:1] + update_group.tensors[3:]}
    )
    assert len(BucketPlan(update_group).sizes) == 3
    with ThreadPoolExecutor() as threads:
        sender, receivers = connect(update_group, threads)
        for version in range(3):
            expected = dict(weights(version))
            received = [threads.submit(receive, receiver) for receiver in receivers]
            sender.send((tensor.name, expected[tensor.name]) for tensor in update_group.tensors)
            for model in received:
                torch.testing.assert_close(model.result(), expected, atol=0, rtol=0)


def test_one_bucket_carries_both_dtypes_and_any_number_of_axes(update_group):
    shapes = {"scale": (), "odd": (3,), "bias": (5,), "stacked": (2, 3, 4)}
    tensors = [TensorSpec(name=k, shape=v, keeps_float32=k in ("scale", "bias")) for k, v in shapes.items()]
    update_group = update_group.model_copy(
        update={"tensors": tensors, "precision": "bfloat16", "bucket_bytes": 2**10, "receivers": 1}
    )
    sent = {
        t.name: torch.randn(t.shape).to(torch.float32 if t.keeps_float32 else torch.bfloat16) for t in tensors
    }
    with ThreadPoolExecutor() as threads:
        buckets = threads.submit(lambda: list(WeightReceiver(update_group, CPU, 0, shapes).receive()))
        WeightSender(update_group, CPU, rank=0).send(sent.items())
    (bucket,) = buckets.result()
    torch.testing.assert_close(dict(bucket), sent, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [([*SHAPES][:-1], "has no place for norm"), ([*SHAPES, "experts.4"], "does not send experts.4")],
)
def test_an_unknown_or_missing_name_raises(update_group, wanted, message):
    with pytest.raises(SyncError, match=message):
        WeightReceiver(update_group, CPU, 0, wanted)


def test_a_generator_that_skips_a_tensor_raises(update_group):
    with ThreadPoolExecutor() as threads:
        sender, _ = connect(update_group, threads)
    with pytest.raises(SyncError, match=r"expected embedding \(50, 16\), got experts\.0"):
        sender.send(list(weights(0))[1:])


def test_releasing_a_bucket_to_a_lost_trainer_is_an_abort_and_no_error(update_group):
    def release_until_the_loss_shows():
        for _ in range(1000):
            flag.push("released/0")

    store, address = open_store("127.0.0.1")
    flag = AbortFlag(update_group.model_copy(update={"address": address}))
    del store
    with pytest.raises(SyncAborted, match="store is gone"):
        release_until_the_loss_shows()
