"""A tiny job whose actors are killed at random moments, beside one that is left alone.

Both are deterministic, so their weights, samples and metrics must agree bit for bit.
"""

import argparse
import os
import random
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil
import ray

from benchmarks.measuring import print_setting, print_table
from paceline.services.cluster.connection import ray_cluster
from paceline.services.controller.job import run_plan
from paceline.services.plan.plan import make_plan
from paceline.services.run.logger import Observer
from tests.services.faults import outcome
from tests.services.jobs import inbox, run_job, tiny_job
from tests.tiny import save_model

STEPS_PER_KILL = 6
SETTINGS = {
    "algorithm": {"kl_coef": 0.02},
    "rollout": {"replicas": 2},
    "optimizer": {"lr": 1e-4},
    "checkpoint": {"every": 3},
    "recovery": {"restarts": 10, "backoff_seconds": 0},
    "deterministic": True,
}


class Monkey(Observer):
    """Strikes once the job has passed the step of the last kill, at a random moment of the next step."""

    def __init__(self, kills, seed):
        self.left, self._random = kills, random.Random(seed)
        self.costs = defaultdict(list)  # by role: seconds until a new step, and steps done again
        self.returns, self.full_restarts = defaultdict(list), 0  # by role: seconds until it is back
        self._furthest, self._repeats, self._struck, self._is_aiming = 0, 0, None, False

    def on_status(self, status):
        self._id = status.id

    def on_event(self, event):
        if event.kind in ("role_ready", "recovered") and self._struck:
            role, then, _ = self._struck
            self.returns[role].append(time.monotonic() - then)
        self.full_restarts += "All roles start again" in event.message

    def on_metrics(self, metrics):
        if metrics.step <= self._furthest:
            self._repeats += 1
            return
        self._furthest, now = metrics.step, time.monotonic()
        if self._struck and metrics.step > self._struck[2] + 1:  # An idle role's loss shows a step later.
            role, then, _ = self._struck
            self.costs[role].append((now - then, self._repeats))
            self._struck = None
        if self.left and not self._struck and not self._is_aiming and metrics.step > 3:
            self._is_aiming = True
            threading.Timer(self._random.uniform(0, metrics.step_seconds), self._strike).start()

    def _strike(self):
        actors = ray.get(inbox(self._id).live_state.remote()).actors
        known = [(actor.role, ray._private.state.actors(actor.actor_id)) for actor in actors]
        alive = [(role, each) for role, each in known if each["State"] == "ALIVE"]
        fewest = min(len(self.costs.get(role, ())) for role, _ in alive)  # Every role gets its turn.
        role, victim = self._random.choice(
            [each for each in alive if len(self.costs.get(each[0], ())) == fewest]
        )
        psutil.Process(victim["Pid"]).kill()
        self.left, self._repeats = self.left - 1, 0
        self._struck, self._is_aiming = (role, time.monotonic(), self._furthest), False
        print(f"killed a {role} after step {self._furthest}; {self.left} to go", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Idle threads would spin on the shared cores.
    print_setting("ray")
    with tempfile.TemporaryDirectory() as scratch, ray_cluster(num_cpus=4, num_gpus=0):
        model, folders = save_model(Path(scratch, "model"), "llama-tied"), [Path(scratch, n) for n in "ab"]
        for folder in folders:
            folder.mkdir()
        calm, wild = (tiny_job(f, model, steps=STEPS_PER_KILL * options.kills, **SETTINGS) for f in folders)
        run_job(calm)
        state = run_plan(make_plan(wild), monkey := Monkey(options.kills, options.seed)).state
        is_same = outcome(folders[0] / "run") == outcome(folders[1] / "run")
    rows = [
        (role, len(costs), f"{median(seconds):.1f}", f"{max(seconds):.1f}", max(repeats))
        for role, costs in sorted(monkey.costs.items())
        for seconds, repeats in [zip(*costs, strict=True)]
    ]
    print_table(("Killed", "Times", "Seconds to a new step, median", "Worst", "Most steps done again"), rows)
    returns = [
        (role, f"{median(each):.1f}", f"{max(each):.1f}") for role, each in sorted(monkey.returns.items())
    ]
    print_table(("Killed", "Seconds until it is back, median", "Worst"), returns)
    print(f"all roles started again {monkey.full_restarts} times")
    print(f"{options.kills - monkey.left} kills; the job {state}; equal to the unbroken run: {is_same}")
    raise SystemExit(monkey.left > 0 or monkey.full_restarts > 0 or not is_same)


if __name__ == "__main__":
    main()
