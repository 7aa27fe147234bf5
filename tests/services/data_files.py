"""Writing rows in each format, and reading them back."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet

from paceline.protocol.config.data import SourceSpec
from paceline.services.data.rows.store import RowStore


def as_table(rows, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_text(suffix, rows):
    if suffix in (".csv", ".tsv"):
        return as_table(rows, "," if suffix == ".csv" else "\t")
    if suffix == ".json":
        return json.dumps(rows, indent=1, ensure_ascii=False)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, rows):
    """Rows, or the file's very text or bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(rows, list) and path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        content = as_text(path.suffix, rows) if isinstance(rows, list) else rows
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def rows_of(*sources, **options):
    return [row.model_copy(update={"as_written": {}}) for _, row in read_rows(sources, **options)]


def examples_of(path, kind, *, chat=False):
    return list(RowStore([SourceSpec(path=str(path))], kind, chat=chat))


def encoded(encoder, rows):
    return encoder.collect(encoder.fitting(rows))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def verl_row(question, truth):
    return {
        "data_source": "openai/gsm8k",
        "prompt": [user(question)],
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"index": 3},
    }


TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def read_rows(sources, **options):
    """(place, row), read as a job does."""
    specs = [SourceSpec(path=each) if isinstance(each, str) else each for each in sources]
    return list(RowStore(specs, None, chat=False, **options))
