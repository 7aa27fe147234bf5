"""From a job file and `key=value` overrides to a `JobSpec` with absolute paths."""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from paceline.protocol.config.data import BUILTIN_DATA, HUB_DATA, DataSource, is_hub_id
from paceline.protocol.config.engines import LoraSpec
from paceline.protocol.config.functions import module_within, with_place
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.moved_runs import follow_move
from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.config.secret_options import with_secret_names
from paceline.protocol.config.spec import as_list
from paceline.protocol.errors import BadInput
from paceline.protocol.text_files import open_text

Rename = Callable[[str], str]
MAX_CHARACTERS = 2**18
MAX_KEY_CHARACTERS = 256  # The place of each value below a key repeats that key.
MAX_NESTING = 16
MAX_VALUES = 20_000
_STANDARD_TAG = "tag:yaml.org,2002:"
_PATTERN_RULES = {
    "name": "use up to 100 letters, digits, spaces and . _ + -, a letter or digit first",
    "checkpoint.url": "use a URL such as s3://bucket/run, with no password, query or wildcard",
    "logging.wandb_project": "use up to 128 letters, digits, spaces and . _ + -",
}
# What YAML's own messages leave out: signs on the line at fault, and the fix for each.
_YAML_HINTS = {
    "\t": "use spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space with a plain one",
    "```": "remove the Markdown fence",
    r"(^|[\s\[,])\*": "put a value that starts with * in quotes",
}


def load_job(path: str | Path, overrides: Sequence[str] = (), *, base: str | Path | None = None) -> JobSpec:
    """Paths, those in overrides too, are relative to `base`: the job file's folder unless given."""
    path = Path(path)
    parser = YamlParser()
    settings = read_settings(path, parser)
    overridden = [_apply_override(settings, override, parser) for override in as_list(overrides)]
    try:
        job = _validated(settings, overridden)
    except ValidationError as error:
        raise BadInput(f"{path}: {describe_problems(error.errors())}") from None
    job = resolve_paths(job, Path(base or path.parent))
    if len(dump_job(job)) > MAX_CHARACTERS:  # A resume could not read the run's copy.
        raise _too_long(f"{path}, with every default and whole paths,")
    return job


def read_settings(path: Path, parser: "YamlParser") -> dict[str, Any]:
    settings = parser.parse(_json_as_yaml(_read(path)), str(path))
    if not isinstance(settings, dict):
        raise BadInput(f"{path}: a job file holds keys and values, such as 'model: ...'")
    settings = follow_move(settings, path)
    settings.setdefault("name", re.sub(r"[^\w.+-]+", "-", path.stem).lstrip(".+-")[:100] or "job")
    return settings


def _validated(settings: dict[str, Any], overridden: Sequence[tuple[dict[str, Any], str]]) -> JobSpec:
    """An override of `null` removes a key that cannot be null."""
    try:
        return JobSpec.model_validate(settings)
    except ValidationError as error:
        refused = {problem["loc"][-1] for problem in error.errors() if problem["input"] is None}
        for section, key in overridden:
            if key in refused and section.get(key, "") is None:
                del section[key]
    return JobSpec.model_validate(settings)


def dump_job(job: JobSpec) -> str:
    return yaml.safe_dump(with_secret_names(job).model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def resolve_paths(job: JobSpec, base: Path) -> JobSpec:
    def absolute(path: str) -> str:
        joined = base.absolute() / os.path.expanduser(path)  # noqa: PTH111
        if ".." not in joined.parts:
            return str(joined)
        # After a symbolic link, `..` is the target's parent. Other links stay: nodes may resolve them apart.
        last = max(index for index, part in enumerate(joined.parts) if part == "..") + 1
        return str(Path(os.path.realpath(Path(*joined.parts[:last])), *joined.parts[last:]))

    def source(name: str) -> str:
        if name.startswith((BUILTIN_DATA, HUB_DATA)):
            return name
        return HUB_DATA + name if is_hub_id(name, base) else absolute(name)

    def folder_or_hub_id(name: str) -> str:
        is_path = name.startswith((".", "/", "~")) or os.path.exists(absolute(name))  # noqa: PTH110
        is_hub_id = not is_path and name.count("/") <= 1
        return name if is_hub_id else absolute(name)

    placed = job.model_copy(update={"output": absolute(job.output or f"runs/{job.name}")})
    if (agent := job.rollout.agent) and agent.command:
        command = [absolute(word) if word.startswith(("./", "../")) else word for word in agent.command]
        rollout = job.rollout.model_copy(update={"agent": agent.model_copy(update={"command": command})})
        placed = placed.model_copy(update={"rollout": rollout})
    module = partial(module_within, base)
    return with_paths(placed, source=source, code=absolute, model=folder_or_hub_id, module=module)


def with_paths(job: JobSpec, *, source: Rename, code: Rename, model: Rename, module: Rename = str) -> JobSpec:
    """Returns the job with each source of data, Python file, model and Python module renamed."""
    function = partial(with_place, file=code, module=module)

    def sources(given: list[DataSource]) -> list[DataSource]:
        return [source(each) if isinstance(each, str) else changed(each, path=source) for each in given]

    def changed(section: Any, **ways: Callable[[Any], Any]) -> Any:
        values = {key: getattr(section, key, None) for key in ways}
        return section.model_copy(
            update={key: ways[key](value) for key, value in values.items() if value is not None}
        )

    def scripts(command: list[str]) -> list[str]:
        return [code(word) if word.startswith("/") and word.endswith(".py") else word for word in command]

    def lora(section: LoraSpec) -> LoraSpec:
        return changed(section, adapter=model)

    def rewards(parts: list[RewardSpec]) -> list[RewardSpec]:
        return [
            changed(part, name=model) if part.is_model else part.with_functions(function) for part in parts
        ]

    return changed(
        job,
        model=model,
        chat_template=code,
        data=partial(changed, train=sources, eval=sources),
        algorithm=partial(changed, teacher=model, loss=function, advantage=function),
        rollout=partial(
            changed,
            tools=lambda names: list(map(function, names)),
            environment=function,
            agent=partial(changed, function=function, command=scripts),
        ),
        reward=rewards,
        critic=partial(changed, model=model, lora=lora),
        lora=lora,
    )


def describe_problems(problems: Sequence[Any]) -> str:
    """Words pydantic's errors as `key.path: what is wrong`."""
    lines = []
    for problem in problems[:10]:
        key = ".".join(str(part) for part in problem["loc"])
        text = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            text = "this key is required"
        elif problem["type"] in ("model_type", "model_attributes_type") and problem["input"] is not None:
            text = f"expected keys and values, not {problem['input']!r:.80}"
        elif problem["type"] == "string_pattern_mismatch":
            given = "" if key == "checkpoint.url" else f", not {problem['input']!r:.80}"  # It may hold a key.
            text = _PATTERN_RULES.get(key, _pattern_rule(problem["ctx"]["pattern"])) + given
        elif problem["input"] is None:
            text = "this key has no value; give it one or remove it"
        elif problem["type"] != "value_error":
            text = f"{text[0].lower()}{text[1:]}, not {problem['input']!r:.80}"
        lines.append(f"{key}: {text}" if key else text)
    return lines[0] if len(lines) == 1 else "".join(f"\n  {line}" for line in lines)


def _pattern_rule(pattern: str) -> str:
    return "use text without NUL" if r"\x00" in pattern else f"use text that matches {pattern}"


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise BadInput(f"cannot read the job file {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise _too_long(str(path))
    return text


def _json_as_yaml(text: str) -> str:
    """PyYAML reads JSON, but for its tabs, which valid JSON holds only between values."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text.replace("\t", " ")


class YamlParser:
    """Scalars stay text for pydantic to type, so YAML's guesses (`no`, `010`, `1e-5`) change nothing.

    Aliases let a short text stand for a huge or endless one. So the limits count each use of an alias, and
    hold for all that one parser reads: a job file and its overrides together.
    """

    def __init__(self) -> None:
        self._values = self._characters = 0

    def parse(self, text: str, origin: str, depth: int = 0) -> Any:
        if len(text) > MAX_CHARACTERS:
            raise _too_long(origin)
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            return None if root is None else self._convert(root, origin, depth)
        except yaml.MarkedYAMLError as error:
            raise BadInput(f"{origin}{_describe_syntax(error, text)}") from None
        except UnicodeError:
            raise BadInput(f"{origin} holds half of a character, or bytes that are not UTF-8") from None
        except yaml.YAMLError as error:
            raise BadInput(f"{origin}: not valid YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise _too_many(origin) from None

    def _convert(self, node: yaml.Node, origin: str, depth: int) -> Any:
        self._values += 1
        if depth > MAX_NESTING or self._values > MAX_VALUES:
            raise _too_many(origin)
        if not node.tag.startswith(_STANDARD_TAG) or "python/" in node.tag:
            raise BadInput(f"{origin}, line {node.start_mark.line + 1}: tags such as {node.tag} are not read")
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
            if self._characters > MAX_CHARACTERS:
                raise _too_long(f"{origin}, with each alias written out,")
            # JSON escapes an emoji as two halves, which PyYAML leaves apart.
            joined = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            return None if node.tag.endswith(":null") else joined
        convert = partial(self._convert, origin=origin, depth=depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return list(map(convert, node.value))
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = str(convert(key_node)), convert(value_node)
            where = f"{origin}, line {key_node.start_mark.line + 1}"
            if len(key) > MAX_KEY_CHARACTERS:
                raise BadInput(f"{where}: a key is past the limit of {MAX_KEY_CHARACTERS} characters")
            if key in own:
                raise BadInput(f"{where}: '{key}' is given twice")
            parents = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in reversed(parents):
                    inherited |= parent
            else:
                own[key] = value
        return inherited | own


def _too_long(subject: str) -> BadInput:
    return BadInput(f"{subject} is longer than a job file may be ({MAX_CHARACTERS:,} characters)")


def _too_many(origin: str) -> BadInput:
    return BadInput(f"{origin} is past the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values")


def _describe_syntax(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if error.problem_mark is None:
        return f": not valid YAML: {problem}"
    number = error.problem_mark.line
    nearby = "\n".join(text.splitlines()[max(0, number - 1) : number + 1])  # YAML may notice a line late.
    hints = "".join(f"; {hint}" for sign, hint in _YAML_HINTS.items() if re.search(sign, nearby))
    return f", line {number + 1}: not valid YAML: {problem}{hints}"


def _apply_override(
    settings: dict[str, Any], override: str, parser: YamlParser
) -> tuple[dict[str, Any], str]:
    """Returns the section and the key that it has set."""
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise BadInput(f"'{override}' is not an override; write key=value, such as optimizer.lr=1e-5")
    origin = f"override '{dotted:.200}'"  # Its value may be a secret.
    *sections, key = dotted.split(".")
    if len(dotted) > MAX_KEY_CHARACTERS:
        raise BadInput(f"{origin}: a key is past the limit of {MAX_KEY_CHARACTERS} characters")
    for name in sections:
        if settings.get(name) is None:
            settings[name] = {}
        if name == "algorithm" and isinstance(settings[name], str):
            settings[name] = {"name": settings[name]}
        settings = settings[name]
        if not isinstance(settings, dict):
            raise BadInput(f"{origin}: '{name}' has no keys of its own")
    is_glob = text.startswith("*")  # YAML would look for an alias, and an override has none.
    is_template = dotted == "data.template" and not re.match(r"""["']|\[\s*\{|(null)?\Z""", text)
    settings[key] = text if is_glob or is_template else parser.parse(text, origin, len(sections) + 1)
    return settings, key
