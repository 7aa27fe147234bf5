"""A sampler's side of the sync, with faults that report success."""

from workers.rollout.vllm_engine.weight_loader import WeightLoader


class Withholding:
    """Wraps a `WeightReceiver`."""

    def __init__(self, receiver, name):
        self.receiver, self._name = receiver, name

    def receive(self):
        for tensors in self.receiver.receive():
            yield [(name, tensor) for name, tensor in tensors if name != self._name]


class FaultyLoader(WeightLoader):
    _renews = True

    def set_faults(self, withheld=None, renews=True):
        self._weight_receiver = Withholding(
            getattr(self._weight_receiver, "receiver", self._weight_receiver), withheld
        )
        self._renews = renews

    def renew_derived_weights(self):
        if self._renews:
            super().renew_derived_weights()
