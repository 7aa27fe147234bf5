"""Signals to a job's real processes, at chosen moments."""

import signal
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import pytest
import ray
from safetensors.torch import load_file

from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.job import run_plan
from paceline.services.controller.loop import Loop
from paceline.services.plan.plan import make_plan
from paceline.services.run.logger import Observer
from tests.services.jobs import records

KILL, STOP = signal.SIGKILL, signal.SIGSTOP
# The call that begins each phase. A save goes on in the background after `begin_save`.
PHASES = {"sampling": "sample", "training": "train", "sync": "send_weights", "saving": "saved_files"}
TIMINGS = ("seconds", "per_second", "peak_memory_gib")


class Blow(NamedTuple):
    step: int  # It falls at the first such phase once this many steps are done.
    phase: str
    signal: int
    role: str
    rank: int = 0
    child: str = ""  # part of a child process's name, to hit that one
    spares_save: bool = False  # It waits for a save in the background, which tiny steps can outrun.
    hurries: bool = False  # Waits for its victim get a fortieth of their deadline, and all others keep it.


class Assault(Observer):
    """One blow at a time: the next waits until the job is whole again."""

    def __init__(self, blows, on_step, gap):
        self.gap = gap
        self.blows, self.victims, self._on_step = list(blows), [], on_step
        self._groups, self._step, self._hurried = {}, 0, set()
        self.actors = defaultdict(set)  # the ids of all that each role has had

    def on_status(self, status):
        self._id, self._step = status.id, status.step

    def on_metrics(self, metrics):
        self._on_step(self._id, metrics.step, self)

    def pids(self, role):
        ids = self._groups[role].actor_ids()
        return {rank: ray._private.state.actors(actor_id)["Pid"] for rank, actor_id in ids.items()}

    def hurries(self, group, rank, call):
        """A replica is asked to receive just before the blow of a sync falls."""
        if self.blows and (blow := self.blows[0]).hurries and self._step >= blow.step:
            return (blow.role, blow.rank, blow.phase, call) == (group.role, rank, "sync", "receive_weights")
        return group.actor_ids().get(rank) in self._hurried

    def before(self, group, call):
        self._groups[group.role] = group
        self.actors[group.role].update(group.actor_ids().values())
        blow = self.blows[0] if self.blows else None
        if not blow or self._step < blow.step or call != PHASES[blow.phase] or survivors(self.victims):
            return
        if pid := self.pids(blow.role).get(blow.rank):
            processes = [actor := psutil.Process(pid), *actor.children(recursive=True)]
            next(each for each in processes if blow.child in each.name()).send_signal(blow.signal)
            self.victims += processes
            if blow.hurries:
                self._hurried.add(self._groups[blow.role].actor_ids()[blow.rank])
            # A blow in a save may fall later than planned.
            self.blows = [
                each._replace(step=max(each.step, self._step + self.gap)) for each in self.blows[1:]
            ]


@contextmanager
def assaulted(blows, on_step=lambda job_id, step, assault: None, gap=0):
    assault, submit, obey = Assault(blows, on_step, gap), ActorGroup._submit, Loop._handle_commands
    wait = ActorGroup._within_deadline

    async def await_replicas_and_obey(loop):
        """Tiny steps would all be done before a new replica has started."""
        if assault.blows and loop._done.step >= assault.blows[0].step - 1:
            await loop._replicas.until(lambda: not loop._replicas.are_starting)
            if assault.blows[0].spares_save:
                await loop._saver.finish()
        return await obey(loop)

    def strike_and_submit(group, rank, call, args):
        assault.before(group, call)
        return submit(group, rank, call, args)

    def hurry_and_wait(group, reply, rank, actor, call, deadline=None):
        if assault.hurries(group, rank, call):
            deadline = group.deadline / 40
        return wait(group, reply, rank, actor, call, deadline)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ActorGroup, "_within_deadline", hurry_and_wait)
        patch.setattr(ActorGroup, "_submit", strike_and_submit)
        patch.setattr(Loop, "_handle_commands", await_replicas_and_obey)
        yield assault


def survive(job, blows, **options):
    """Returns how many actors each role has had."""
    with assaulted(blows, **options) as assault:
        assert run_plan(make_plan(job), assault).state == "succeeded"
    assert not assault.blows, "the job ended before these fell"
    assert not survivors(assault.victims)
    return {role: len(ids) for role, ids in assault.actors.items()}


def survivors(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, processes))


def messages(run, kind):
    return [event["message"] for event in records(run, "events") if event["kind"] == kind]


def outcome(run):
    """All that two runs of a deterministic job must share."""
    metrics = [{k: v for k, v in step.items() if not k.endswith(TIMINGS)} for step in records(run, "metrics")]
    weights = {name: t.numpy().tobytes() for name, t in load_file(run / "model/model.safetensors").items()}
    return {
        "metrics": metrics,
        "samples": records(run, "samples"),
        "evals": records(run, "evals"),
        "weights": weights,
    }
