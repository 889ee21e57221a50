"""`inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...core.sizes import human_size
from ..command import Result, command
from ..options import FILE, flag, taking

if TYPE_CHECKING:
    from ...formats.inspection import Inspection


SHOWN_CHARACTERS = 100


@command("inspect", "dist/gpt2/gpt2-Q8_0.gguf --tensors")
@taking(click.argument("file", type=FILE), flag("--tensors", "List every tensor."))
def inspect(file: str, tensors: bool = False) -> Result:
    """Show a GGUF file's keys and tensors."""
    from ...formats.inspection import inspect_file

    inspection = inspect_file(Path(file))
    return Result(inspection, lambda: _show_inspection(inspection, tensors))


def _show_inspection(inspection: "Inspection", every_tensor: bool) -> None:
    from ..tables import say, show_table

    say(f"{inspection.name}: {human_size(inspection.size)}, {len(inspection.tensors)} tensors", "bold")
    show_table(["Key", "Value"], [(key, _brief(key, value)) for key, value in inspection.metadata.items()])
    groups: dict[tuple[str, ...], list[int]] = {}
    for tensor in inspection.tensors:
        shape = " x ".join(map(str, tensor.shape))
        groups.setdefault((tensor.name, shape, tensor.type) if every_tensor else (tensor.type,), []).append(
            tensor.size
        )
    if groups:
        say()
        titles = ["Tensor", "Shape", "Type"] if every_tensor else ["Type", "Tensors>"]
        rows = [
            (*key, *([] if every_tensor else [len(sizes)]), human_size(sum(sizes)))
            for key, sizes in groups.items()
        ]
        show_table([*titles, "Size>"], rows)


def _brief(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['length']:,} items: {json.dumps(value['first'], ensure_ascii=False)[1:-1]}, …"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= SHOWN_CHARACTERS or key.startswith("ggufpress."):
        return text
    return f"{text[:SHOWN_CHARACTERS]}…"
