"""Reading the run folders and checkpoints of format 1 as those of today's format."""

from protocol.records import Event, ExportRecord
from services.run.files import read_lines
from services.run.folder import RunFolder
from workers.model_files import ADAPTER_WEIGHTS, weight_files

_EXPORTED = (
    *("README.md", "config.json", "generation_config.json", "*processor_config.json", "adapter_config.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "adapter_model.safetensors"),
    *("model.safetensors", "model-[0-9][0-9][0-9][0-9][0-9].safetensors", "model.safetensors.index.json"),
)


def export_record(folder: RunFolder) -> ExportRecord | None:
    """Format 1 kept none, so its files are known by their names, and its step by the job's last success."""
    steps = [event.step for event, _ in read_lines(folder.events, Event) if event.kind == "succeeded"]
    if not steps:
        return None
    roots = folder.model, folder.adapter
    found = (path for root in roots for pattern in _EXPORTED for path in root.glob(pattern))
    sizes = {path: path.stat().st_size for path in found if path.is_file()}
    needed = [folder.model / "config.json", *weight_files(folder.model)]
    if (folder.adapter / "adapter_config.json").exists():
        needed.append(folder.adapter / ADAPTER_WEIGHTS)
    sizes = dict.fromkeys(needed, 0) | sizes
    return ExportRecord(
        step=steps[-1], file_sizes={str(path.relative_to(folder.path)): size for path, size in sizes.items()}
    )
