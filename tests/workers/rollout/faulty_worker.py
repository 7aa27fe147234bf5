"""A rollout engine's side of the sync, with faults that report success."""

from functools import partial

from paceline.workers.rollout.vllm_engine.weight_loader import WeightLoader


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

    def blocks_of_routes(self):
        connector = self.model_runner.aux_output_connector
        return connector._store and connector._store._store.num_slots

    def take_counts(self):
        """Bursts and preemptions since the last call. The first call starts counting."""
        if "_counts" not in vars(self):
            self._counts, execute = [0, 0], self.execute_model

            def counting(output):
                self._counts[0] += hasattr(output, "burst")
                self._counts[1] += len(output.preempted_req_ids)
                return execute(output)

            self.execute_model = counting
        counts, self._counts = self._counts, [0, 0]
        return counts

    def shift_burst_plans(self, is_faulty):
        """Each row of a burst then misses its own token."""
        for group in self._decoder._groups:
            vars(group).pop("plan", None)
            if is_faulty:
                group.plan = partial(_plan_one_short, group.plan)


def _plan_one_short(plan, burst, size):
    plan(burst._replace(positions=[max(0, position - 1) for position in burst.positions], prefixes=[]), size)
