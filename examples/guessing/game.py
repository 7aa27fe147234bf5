"""An environment is a class with `reset` and `step`. Each episode gets an instance of its own."""

import re


class Guessing:
    def reset(self, answer: str) -> None:
        self.secret, self.prize = int(answer), 1.0

    def step(self, reply: str) -> tuple[str, float, bool]:
        """What the model is told, its reward for this turn, and whether the episode is over."""
        numbers = [int(digits) for digits in re.findall(r"\d{1,9}", reply)]
        if numbers == [self.secret]:
            return "Right.", self.prize, True
        self.prize *= 0.8  # A penalty would make it pay to ramble until the tokens run out.
        if len(numbers) != 1:
            return "Reply with one number.", 0.0, False
        return "Higher." if numbers[0] < self.secret else "Lower.", 0.0, False
