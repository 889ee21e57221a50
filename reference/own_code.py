"""A repository's own model class as the proof's reference, where transformers has none."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.documents import read_json
from ..core.errors import SourceError
from ..core.files import write_file
from ..core.source import SourceFiles
from ..formats.mapped import ModelKind
from ..text.engines.classes import code_files
from ..text.trust import Trust
from .settings import resolved_settings

AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "reranker": "AutoModelForSequenceClassification",
}


def own_model_code(files: SourceFiles, trust: Trust) -> list[str]:
    """The files to run; none if transformers has the class. Untrusted or absent code is a `SourceError`."""
    if resolved_settings(files) is not None:
        return []
    targets = _own_classes(files).values()
    if not targets:
        raise SourceError(
            "There is nothing to compare the file with: transformers does not accept config.json."
        )
    modules = {target.rpartition("--")[2].rpartition(".")[0]: target for target in targets}
    code = sorted({name for module, target in modules.items() for name in code_files(files, module, target)})
    trust.require(files, code, "its model")
    return code


def staged_code(files: SourceFiles, code: Sequence[str], folder: Path) -> Path:
    """The trusted files and no others, beside a config that names only those."""
    folder.mkdir()
    for name in code:
        write_file(folder / name, files.read(name))
    here = {key: target.rpartition("--")[2] for key, target in _own_classes(files).items()}
    config = read_json(files, "config.json") | {"auto_map": here}
    config.pop("quantization_config", None)  # The weights that it gets are unpacked already.
    write_file(folder / "config.json", json.dumps(config).encode())
    return folder


def own_class_and_config(folder: Path, kind: ModelKind) -> tuple[Any, Any]:
    """In the child."""
    from transformers import AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return get_class_from_dynamic_module(config.auto_map[AUTO_CLASSES.get(kind, "AutoModel")], folder), config


def _own_classes(files: SourceFiles) -> dict[str, str]:
    auto_map = read_json(files, "config.json").get("auto_map")
    if not isinstance(auto_map, dict):
        return {}
    return {key: str(target) for key, target in auto_map.items() if key != "AutoTokenizer"}
