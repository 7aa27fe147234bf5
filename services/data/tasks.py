"""Built-in tasks, generated the same way on every machine."""

import random
from collections.abc import Callable

from protocol.errors import BadInput, suggestion
from protocol.job import BUILTIN_DATA
from protocol.messages import Row

_NAMES = ("Ann", "Bob", "Tom", "Eve", "Sam", "Kim", "Joe", "Amy", "Max", "Liz", "Dan", "Sue")
_TEST_ROWS, _TRAIN_ROWS = 200, 2000


def _ages() -> list[Row]:
    """Distinct prompts such as "Ann is 31, Bob is 54, Tom is 17. Bob's age:"."""
    generator = random.Random(0)
    rows: dict[str, Row] = {}
    while len(rows) < _TEST_ROWS + _TRAIN_ROWS:
        people = list(zip(generator.sample(_NAMES, 3), generator.sample(range(10, 100), 3), strict=True))
        place = generator.randrange(3)
        asked, answer = people[place]
        prompt = ", ".join(f"{name} is {age}" for name, age in people) + f". {asked}'s age:"
        rows[prompt] = Row(prompt=prompt, answer=str(answer), columns={"place": place + 1})
    return list(rows.values())


_TASKS: dict[str, Callable[[], list[Row]]] = {
    f"{BUILTIN_DATA}ages/test": lambda: _ages()[:_TEST_ROWS],
    f"{BUILTIN_DATA}ages/train": lambda: _ages()[_TEST_ROWS:],
}


def builtin_rows(name: str) -> list[Row]:
    if name not in _TASKS:
        raise BadInput(f"unknown built-in task '{name}'; {suggestion(name, _TASKS)}")
    return _TASKS[name]()
