"""A decoder that was trained to say whether a document answers a query. Its config does not show that."""

from typing import Any

from ...core import events
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.source_card import read_source_card
from .pooling import module_folders
from .select import embedding_rows
from .sentences import PROMPTS_FILE

RANKING_TASK = "text-ranking"
# Qwen3-Reranker's prompt, with its default instruction. llama-server fills in the two names.
RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    "Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "Given a "
    "web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n"
    "<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def is_reranker(files: SourceFiles) -> bool:
    """By its sentence-transformers files, its card's task, or its own name."""
    if read_json(files, PROMPTS_FILE).get("model_type") == "CrossEncoder":
        return True
    with events.listening(lambda _: None):
        task = read_source_card(files).pipeline_tag
    return task == RANKING_TASK or (not task and "reranker" in files.label.lower())


def verdict_tokens(files: SourceFiles) -> tuple[int, int]:
    """The ids of the answers yes and no."""
    ids: list[Any] = []
    for folder in module_folders(files, "LogitScore"):
        ids = [
            read_json(files, f"{folder}/config.json").get(f"{word}_token_id") for word in ("true", "false")
        ]
    if not ids:
        model = read_json(files, "tokenizer.json").get("model")
        vocabulary = model.get("vocab") if isinstance(model, dict) else None
        ids = [vocabulary.get(word) if isinstance(vocabulary, dict) else None for word in ("yes", "no")]
    if not all(type(token) is int and 0 <= token < (embedding_rows(files) or 0) for token in ids):
        raise SourceError(
            f"{files.label} is a reranker, and has no tokens for yes and no.", "Get a complete copy."
        )
    return ids[0], ids[1]
