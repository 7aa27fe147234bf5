"""Built-in tasks, generated the same way on every machine."""

import random
import re
from collections.abc import Callable
from functools import partial

from paceline.protocol.config.data import BUILTIN_DATA
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.messages import Row

_NAMES = ("Ann", "Bob", "Tom", "Eve", "Sam", "Kim", "Joe", "Amy", "Max", "Liz", "Dan", "Sue")
_TEST_ROWS, _TRAIN_ROWS = 200, 2000


def _ages() -> list[Row]:
    """Generates distinct prompts such as "Ann is 31, Bob is 54, Tom is 17. Bob's age:"."""
    generator = random.Random(0)
    rows: dict[str, Row] = {}
    while len(rows) < _TEST_ROWS + _TRAIN_ROWS:
        people = list(zip(generator.sample(_NAMES, 3), generator.sample(range(10, 100), 3), strict=True))
        place = generator.randrange(3)
        asked, answer = people[place]
        prompt = ", ".join(f"{name} is {age}" for name, age in people) + f". {asked}'s age:"
        rows[prompt] = Row(prompt=prompt, answer=str(answer), columns={"place": place + 1})
    return list(rows.values())


def _with_answers(row: Row, number: int, form: str) -> Row:
    """Makes a row for offline algorithms. A wrong answer is another person's age."""
    others = [age for age in re.findall(r"\d+", str(row.prompt)) if age != row.answer]
    right, wrong = f" {row.answer}", f" {others[number // 2 % 2]}"
    columns = {
        "completions": {"completion": right},
        "pairs": {"chosen": right, "rejected": wrong},
        "labelled": {"completion": wrong if number % 2 else right, "label": not number % 2},
    }
    return Row(prompt=row.prompt, columns=columns[form])


def _ages_as(rows: slice, form: str) -> list[Row]:
    return [_with_answers(row, number, form) if form else row for number, row in enumerate(_ages()[rows])]


_TASKS: dict[str, Callable[[], list[Row]]] = {
    f"{BUILTIN_DATA}ages/{split}-{form}".removesuffix("-"): partial(_ages_as, rows, form)
    for split, rows in (("test", slice(_TEST_ROWS)), ("train", slice(_TEST_ROWS, None)))
    for form in ("", "completions", "pairs", "labelled")
}


def builtin_rows(name: str) -> list[Row]:
    if name not in _TASKS:
        raise BadInput(f"unknown built-in task '{name}'; {suggestion(name, _TASKS)}")
    return _TASKS[name]()
