"""A repository's own model class as the proof's reference, where transformers has none."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...convert.checkpoint.defaults import resolve_config
from ...convert.mapping.families import text_config
from ...convert.script.staging import stage
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.files import write_file
from ...core.source import SourceFiles
from ...formats.mapped import ModelKind
from ...text.engines.classes import code_files
from ...text.trust import Trust

AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "reranker": "AutoModelForSequenceClassification",
}


def own_model_code(files: SourceFiles, trust: Trust) -> list[str]:
    """The files to run; none if transformers has the class. Untrusted or absent code is a `SourceError`."""
    written = read_json(files, "config.json")
    config_type, settings = text_config(written)
    auto_map = written.get("auto_map")
    targets = (
        [str(name) for key, name in auto_map.items() if key != "AutoTokenizer"]
        if isinstance(auto_map, dict)
        else []
    )
    try:
        resolve_config(config_type, settings)
    except SourceError as error:
        if not targets:
            raise SourceError(f"There is nothing to compare the file with. {error.cause}") from None
        modules = {target.rpartition("--")[2].rpartition(".")[0]: target for target in targets}
        code = sorted(
            {name for module, target in modules.items() for name in code_files(files, module, target)}
        )
        trust.require(files, code, "its model")
        return code
    return []


def staged_code(source: SourceFiles, code: Sequence[str], weights: SourceFiles, folder: Path) -> Path:
    """The trusted files and no others, beside the config and the weights, which may be an excerpt's."""
    stage(weights, folder, header_only=False)
    for name in code:
        write_file(folder / name, source.read(name))
    own = read_json(source, "config.json")["auto_map"]
    here = {key: str(target).rpartition("--")[2] for key, target in own.items() if key != "AutoTokenizer"}
    (folder / "config.json").write_text(json.dumps(read_json(weights, "config.json") | {"auto_map": here}))
    return folder


def load_own_model(folder: Path, kind: ModelKind) -> tuple[Any, Any]:
    """In the child: the model, and what transformers says of its loading."""
    import torch
    import transformers

    auto_class = getattr(transformers, AUTO_CLASSES.get(kind, "AutoModel"))
    model, loading = auto_class.from_pretrained(
        folder, trust_remote_code=True, dtype=torch.float32, output_loading_info=True
    )
    model.config.use_cache = False
    return model, loading
