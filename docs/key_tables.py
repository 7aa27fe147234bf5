"""Writes the manual's tables of job-file keys from the schema: `make docs`.

A table stands between `<!-- keys of A -->` and `<!-- end -->`. `A - B` leaves out the keys that B has,
and `A in B` gives A's keys as its subclass B has them.
"""

import json
import re
from pathlib import Path

import paceline.protocol.config.job  # noqa: F401 - It defines or imports every section.
from paceline.protocol.config.spec import Spec

PAGES = sorted(Path(__file__).parent.glob("*.md"))
_TABLE = re.compile(r"(<!-- keys of (\w+)(?: - (\w+))?(?: in (\w+))? -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADER = "| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
_BOUNDS = {"exclusiveMinimum": "above", "minimum": "from", "exclusiveMaximum": "below", "maximum": "up to"}


def sections(base=Spec):
    return {name: kind for own in base.__subclasses__() for name, kind in sections(own).items()} | {
        base.__name__: base
    }


def default_of(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, Spec):
        return "unset"
    if value in ([], {}):
        return "none"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def values_of(schema):
    options = schema.get("anyOf", [schema])
    choices = [f"`{choice}`" for option in options for choice in option.get("enum", ())]
    bounds = [f"{word} {each[key]:,.10g}" for each in options for key, word in _BOUNDS.items() if key in each]
    listed = ", ".join(choices + [bound for bound in bounds if "e+" not in bound])
    return re.sub(r"from (\S+), up to ", r"\1 to ", listed)


def table(section, without, owner):
    """A key with no description is a section, which has a table of its own."""
    schemas = owner.model_json_schema()["properties"]
    rows = [
        (f"`{name}`", default_of(field), values_of(schemas[name]), " ".join(field.description.split()))
        for name, field in owner.model_fields.items()
        if field.description and name in section.model_fields and name not in without.model_fields
    ]
    return _HEADER + "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def with_tables(text):
    known = sections()

    def filled(found):
        start, section, without, owner, end = found.groups()
        return start + table(known[section], known[without or "Spec"], known[owner or section]) + end

    return _TABLE.sub(filled, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
