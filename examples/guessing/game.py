"""An environment is a class with `reset` and `step`. Each episode gets an instance of its own."""

import re


class Guessing:
    def reset(self, answer: str) -> None:
        self.secret = int(answer)

    def step(self, reply: str) -> tuple[str, float, bool]:
        """What the model is told, its reward for this turn, and whether the episode is over."""
        numbers = re.findall(r"\d{1,9}", reply)
        if len(numbers) != 1:
            return "Reply with one number.", -0.2, False
        if (guess := int(numbers[0])) == self.secret:
            return "Right.", 1.0, True
        return "Higher." if guess < self.secret else "Lower.", -0.1, False
