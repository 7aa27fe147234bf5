"""A teacher's outputs reach the student through files in a folder that all nodes share.

They are gigabytes a step, so a batch carries only each token's address, and a rank reads only its own rows.
Each group has one file, which outlives the teacher and is removed once the student has used it.
"""

import secrets
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from paceline.protocol.batch import Batch, TeacherHead, TeacherOutputs, filled

_HEAD = "head.pt"


def write_outputs(outputs: TeacherOutputs, batch: Batch, folder: Path) -> TeacherOutputs:
    """Returns the addresses of `outputs`, which are those of the tokens in the batch's loss mask."""
    groups = batch.per_token(batch.group_of_samples())[batch.tokens.loss_mask]
    sizes = groups.bincount(minlength=len(batch.group_sizes)).tolist()
    addresses = []
    for size, part in zip(sizes, outputs.split(sizes), strict=True):
        number = secrets.randbits(63)  # A teacher that starts again must not reuse a name.
        if size:
            save_file(dict(part.items()), _path(folder, number))
        addresses.append(torch.stack([torch.full((size,), number), torch.arange(size)], dim=1))
    return TeacherOutputs(address=torch.cat(addresses), batch_size=outputs.batch_size)


def read_outputs(outputs: TeacherOutputs, places: torch.Tensor, folder: Path) -> TeacherOutputs:
    """Returns `outputs[places]`, with values in place of addresses."""
    addresses = filled(outputs.address)
    numbers, rows = addresses[places].unbind(1)
    fields: dict[str, torch.Tensor] = {}
    # A row of padding has no places, and takes its shapes from any file.
    for number in numbers.unique().tolist() or [int(addresses[0, 0])]:
        is_here = numbers == number
        with safe_open(_path(folder, number), "pt") as file:
            for name in file.offset_keys():
                stored = file.get_tensor(name)  # The file is mapped, so only the rows below are read.
                if name not in fields:
                    fields[name] = stored.new_empty(len(places), stored.shape[1])
                fields[name][is_here] = stored[rows[is_here]]
    return TeacherOutputs(**fields, batch_size=places.shape)


def remove_outputs(outputs: TeacherOutputs, folder: Path) -> None:
    for number in filled(outputs.address)[:, 0].unique().tolist():
        _path(folder, number).unlink()


def write_head(head: TeacherHead, folder: Path) -> None:
    torch.save(tuple(head), folder / _HEAD)


def read_head(folder: Path) -> TeacherHead:
    return TeacherHead(*torch.load(folder / _HEAD, mmap=True, weights_only=True))


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:016x}.safetensors"
