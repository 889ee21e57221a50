"""Runs llama.cpp's convert_hf_to_gguf.py for its tensors alone, under the interpreter that the user names.

    python script_driver.py TREE (outline | whole) ARGUMENTS_OF_THE_SCRIPT...

That interpreter need not have ggufpress, so this file imports none of it.
"""

import importlib
import runpy
import sys
from typing import Any


def _without_vocabulary(model: Any) -> None:
    # The script's own step would load repository code, and refuse a tokenizer that its table lacks.
    model._set_vocab_none()
    if token_types := model.hparams.get("type_vocab_size"):
        model.gguf_writer.add_token_type_count(token_types)


def _write_table_only(writer: Any, **_: Any) -> None:
    writer.write_ti_data_to_file()


def main(tree: str, extent: str, *arguments: str) -> None:
    sys.path[:1] = [tree, f"{tree}/gguf-py"]
    conversion: Any = importlib.import_module("conversion")
    find_class = conversion.get_model_class

    def find_class_without_vocabulary(*args: Any, **kwargs: Any) -> Any:
        found = find_class(*args, **kwargs)
        found.set_vocab = _without_vocabulary
        return found

    conversion.get_model_class = find_class_without_vocabulary
    if extent == "outline":
        importlib.import_module("gguf").GGUFWriter.write_tensors_to_file = _write_table_only
    sys.argv = [f"{tree}/convert_hf_to_gguf.py", *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
