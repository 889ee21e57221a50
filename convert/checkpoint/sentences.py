"""What sentence-transformers does to a text before the model sees it: a prompt, and a cut at some length."""

from dataclasses import replace

from ...core.documents import read_json
from ...core.source import SourceFiles
from ...formats.header import Metadata, string, u32
from ...formats.mapped import MappedModel

PROMPTS_FILE, LENGTH_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
KEY_PREFIX = "ggufpress.embedding."
POSITIONS = "position_embd.weight"


def sentence_length(files: SourceFiles) -> int | None:
    """Newer versions keep it in the tokenizer's config."""
    if "modules.json" not in files.sizes:
        return None
    length = read_json(files, LENGTH_FILE).get("max_seq_length")
    length = length or read_json(files, "tokenizer_config.json").get("model_max_length")
    return length if type(length) is int and length > 1 else None


def read_prompts(files: SourceFiles) -> dict[str, str]:
    prompts = read_json(files, PROMPTS_FILE).get("prompts")
    named = prompts.items() if isinstance(prompts, dict) else ()
    return {name: text for name, text in named if text and isinstance(text, str)}


def default_prompt(files: SourceFiles) -> str:
    return read_prompts(files).get(str(read_json(files, PROMPTS_FILE).get("default_prompt_name")), "")


def prompt_keys(files: SourceFiles) -> Metadata:
    """llama.cpp has no keys for prompts, so these are for clients."""
    texts = {f"prompt.{name}": text for name, text in read_prompts(files).items() if name.isidentifier()}
    texts["default_prompt"] = default_prompt(files)
    return {KEY_PREFIX + key: string(text) for key, text in texts.items() if text}


def with_sentence_length(model: MappedModel, files: SourceFiles) -> MappedModel:
    """With that length as its context, which llama.cpp also takes for the rows of the position table."""
    if model.kind != "embedding":
        return model
    notes = [f'The prompt for a {name} is "{text}".' for name, text in read_prompts(files).items()]
    length = sentence_length(files)
    if not length or length >= model.setting("context_length", 0):
        return replace(model, notes=(*model.notes, *notes))
    notes.append(
        f"sentence-transformers cuts a text after {length:,} tokens, so that is the file's context. "
        "llama-server refuses a longer text."
    )
    tensors = tuple(
        replace(t, shape=(length, t.shape[1])) if t.name == POSITIONS else t for t in model.tensors
    )
    metadata = {**model.metadata, f"{model.architecture}.context_length": u32(length)}
    return replace(model, metadata=metadata, tensors=tensors, notes=(*model.notes, *notes))
