"""Runs llama.cpp's convert_hf_to_gguf.py for its tensors alone, under the interpreter that the user names.

    python script_driver.py TREE (header | whole) (mtp | no-mtp) ARGUMENTS_OF_THE_SCRIPT...

That interpreter need not have ggufpress, so this file imports none of it.
"""

import importlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any


def _without_vocabulary(model: Any) -> None:
    # The script's own step would load repository code, and refuse a tokenizer that its table lacks.
    model._set_vocab_none()
    token_types = model.hparams.get("type_vocab_size")
    if token_types:
        model.gguf_writer.add_token_type_count(token_types)


def _write_table_only(writer: Any, **_: Any) -> None:
    writer.write_ti_data_to_file()


def _add_older_spellings(settings: dict[str, Any], written: dict[str, Any]) -> None:
    """The script reads keys that transformers 5 has renamed, or drops as it loads a config."""
    from transformers import CONFIG_MAPPING

    rope = settings.get("rope_parameters") or {}
    layer_types = settings.get("layer_types") or []
    older = {"rotary_pct": rope.get("partial_rotary_factor", 1.0), "rotary_emb_base": rope.get("rope_theta")}
    older |= {key: rope.get(key) for key in ("partial_rotary_factor", "rope_theta")}
    head_size = settings.get("head_dim")
    if head_size:
        older["rotary_dim"] = (
            int(head_size * rope["partial_rotary_factor"]) if "partial_rotary_factor" in rope else None
        )
    if "full_attention" in layer_types:
        period = layer_types.index("full_attention") + 1
        older[
            "sliding_window_pattern" if "sliding_attention" in layer_types else "full_attention_interval"
        ] = period
    if settings.get("model_type") in CONFIG_MAPPING:
        aliases = CONFIG_MAPPING[settings["model_type"]].attribute_map
        older |= {alias: settings.get(key) for alias, key in aliases.items()}
    for key, value in (older | written).items():
        if value is not None and key not in ("rope_scaling", "torch_dtype"):
            settings.setdefault(key, value)
    if isinstance(settings.get("text_config"), dict):
        _add_older_spellings(settings["text_config"], written.get("text_config") or {})


def main(tree: str, extent: str, prediction_layers: str, *arguments: str) -> None:
    sys.path[:1] = [tree, f"{tree}/gguf-py"]
    conversion: Any = importlib.import_module("conversion")
    find_class = conversion.get_model_class

    def find_class_without_vocabulary(*args: Any, **kwargs: Any) -> Any:
        found = find_class(*args, **kwargs)
        found.set_vocab = _without_vocabulary
        if prediction_layers == "no-mtp" and getattr(found, "supports_mtp_export", False):
            found.no_mtp = True  # transformers saves a model without them, and leaves them in its config.
        return found

    load_settings = conversion.ModelBase.load_hparams

    def load_settings_in_all_spellings(folder: Path, *args: Any, **kwargs: Any) -> Any:
        settings = load_settings(folder, *args, **kwargs)
        _add_older_spellings(settings, json.loads((folder / "config.json").read_bytes()))
        return settings

    conversion.ModelBase.load_hparams = staticmethod(load_settings_in_all_spellings)
    conversion.get_model_class = find_class_without_vocabulary
    if extent == "header":
        importlib.import_module("gguf").GGUFWriter.write_tensors_to_file = _write_table_only
    sys.argv = [f"{tree}/convert_hf_to_gguf.py", *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
