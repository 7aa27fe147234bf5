"""An ordinary OpenEnv environment: guess a digit. It knows nothing of Paceline."""

import random
import re

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    message: str


class Hint(Observation):
    hint: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **_) -> Hint:
        self._secret, self._state = random.Random(seed).randint(0, 9), State()
        return Hint(hint="0 to 9")

    def step(self, action: Guess, **_) -> Hint:
        self._state.step_count += 1
        if not (digit := re.search(r"[0-9]", action.message)):
            return Hint(hint="no digit", reward=0.0)
        if int(digit[0]) == self._secret:
            return Hint(hint="right", reward=1.0, done=True)
        return Hint(hint="higher" if int(digit[0]) < self._secret else "lower", reward=0.1)

    @property
    def state(self) -> State:
        return self._state


# It needs a session for each episode in flight.
app = create_app(Guessing, Guess, Hint, max_concurrent_envs=256)
