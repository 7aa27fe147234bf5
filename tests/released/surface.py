"""Lists what docs/public.md promises, a fact a line. `python -m tests.released.surface` records new ones."""

import inspect
import json
import re
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel

import paceline
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.rewards import BUILTIN_OPTIONS
from paceline.protocol.records import EventKind
from paceline.services.api.app import make_app
from paceline.services.cli.main import app

RECORD = Path(__file__).with_name("surface.txt")
LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def mark(is_required):
    return "!" if is_required else ""


def shown_default(value):
    return f" = {value}" if isinstance(value, str | int | float | Path) else ""


def schema_facts(place, schema, root):
    """Facts lie at paths, not under class names, which may change."""
    if "$ref" in schema:
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        yield from schema_facts(place, target, root)
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_facts(place, option, root)
    if "items" in schema:
        yield from schema_facts(f"{place}[]", schema["items"], root)
    if kind := schema.get("type"):
        bounds = "".join(f" {key}={float(schema[key])}" for key in (*LOWER, *UPPER) if key in schema)
        yield f"{place} holds {kind}{bounds}"
    for value in schema.get("enum", ()):
        yield f"{place} is {value}"
    properties = schema.get("properties", {})
    if tag := properties.get("name", {}).get("const"):
        place = f"{place}({tag})"
    for name, inner in properties.items():
        default = inner.get("default")
        shown = "" if default is None or isinstance(default, dict) else f" = {json.dumps(default)}"
        yield f"{place}.{name}{mark(name in schema.get('required', ()))}{shown}"
        yield from schema_facts(f"{place}.{name}", inner, root)


def without_bounds(fact):
    return re.sub(r" \w+=\S+", "", fact) if " holds " in fact else fact


def covers(new, old):
    """Tells whether it accepts all that an older fact of the same place and type did."""
    now, before = ({k: float(v) for k, v in re.findall(r" (\w+)=(\S+)", fact)} for fact in (new, old))
    return all(
        key in before and (bound <= before[key] if key in LOWER else bound >= before[key])
        for key, bound in now.items()
    )


def lost(before, now):
    """A bound may widen or go."""
    return {
        old
        for old in before - now
        if not any(without_bounds(new) == without_bounds(old) and covers(new, old) for new in now)
    }


def job_facts():
    for place, kind in {"job": JobSpec, **{f"reward({n})": k for n, k in BUILTIN_OPTIONS.items()}}.items():
        yield place
        yield from schema_facts(place, schema := kind.model_json_schema(), schema)


def route_facts():
    """A body that is a job has the job's facts."""
    document, replies = make_app(None, None).openapi(), {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            for each in operation.get("parameters", ()):
                default = shown_default(each["schema"].get("default"))
                yield f"{route} takes {each['name']}{mark(each.get('required'))}{default}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            for fact in schema_facts("job", body.get("schema", {}), document):
                if fact not in JOB_FACTS:
                    yield f"{route} takes body{fact.removeprefix('job')}"
            for code, reply in operation["responses"].items():
                schema = reply.get("content", {}).get("application/json", {}).get("schema", {})
                name = schema.get("$ref", "").rpartition("/")[2]
                yield f"{route} gives {code} {name}".strip()
                replies[name] = schema
    for name, schema in replies.items():
        for fact in schema_facts(name, schema, document):
            if not fact.endswith(" holds null"):
                yield f"reply {without_bounds(fact).partition(' = ')[0].removesuffix('!')}"


def command_facts():
    root = typer.main.get_command(app)
    for name, command in {"paceline": root, **{f"paceline {k}": v for k, v in root.commands.items()}}.items():
        yield name
        for place, each in enumerate(p for p in command.params if p.param_type_name == "argument"):
            yield f"{name} argument {place}{mark(each.required)}{shown_default(each.default)}"
        for each in (p for p in command.params if p.param_type_name == "option"):
            for flag in each.opts + each.secondary_opts:
                yield f"{name} {flag}{mark(each.required)}{shown_default(each.default)}"


def python_facts():
    def callable_facts(name, value):
        yield name
        if inspect.isclass(value) and issubclass(value, BaseModel):  # The manual shows only its fields.
            return
        if inspect.isclass(value):
            for key, member in vars(value).items():
                if inspect.isfunction(member) and (key == "__init__" or not key.startswith("_")):
                    yield from callable_facts(f"{name}.{key}", member)
            return
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            position = "" if each.kind == each.KEYWORD_ONLY else f" at {place}"
            if each.name != "self":
                is_required = each.default is each.empty
                yield f"{name} takes {each.name}{mark(is_required)}{position}{shown_default(each.default)}"

    for name in paceline.__all__:
        yield from callable_facts(f"paceline.{name}", getattr(paceline, name))


JOB_FACTS = set(job_facts())


def present():
    events = (f"event {kind}" for kind in get_args(EventKind))
    return JOB_FACTS | {*route_facts(), *command_facts(), *python_facts(), *events}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | present())))
