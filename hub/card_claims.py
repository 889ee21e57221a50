"""What the card says was shown to work, and what was not, in a downloader's words."""

from collections.abc import Iterator

from ..formats import findings
from ..formats.report import Check, Report

# What a waived check leaves open, by the check's name.
SUBJECTS = {
    "that the files load and run": ("loads",),
    "that the files compute what the source model does": (
        "source_rows", "source_outputs", "sentence_embeddings", "lora_outputs", "hyperparameters",
        "read_back", "source_settings", "fine_tuned",
    ),
    "that text becomes the source's tokens": (
        "token_ids", "round_trip", "vocab_entries", "same_vocabulary", "limit_effects",
    ),
    "that chats get the source's prompts": ("chat", "chat_server"),
    "that answers end": ("stop_tokens", "chat_stops"),
    "that tools and thinking work": ("reasoning_tags", "tool_calls", "thinking", "printed_tokens"),
    "that filling in code works": ("infill",),
    "that the quants are close to the original": ("quality",),
    "that the files have the types and sizes that their names say": ("file_type", "fitted_size"),
    "that the sampling settings are the source's": ("generation_defaults",),
    "that images work": ("projector_outputs", "projector_loads", "image_answers"),
    "that audio works": ("audio_outputs",),
    "that multi-token prediction works": ("prediction_outputs",),
    "that the draft works": ("draft",),
    "that passages come in the source's order": ("rerank_server", "retrieval"),
    "that the files work in Ollama": ("ollama", "ollama_images"),
}  # fmt: skip


def waivers(report: Report) -> list[str]:
    sentences = []
    for check in report.checks:
        if check.waiver:
            subject = next(
                (words for words, names in SUBJECTS.items() if check.name in names), "that all is well"
            )
            sentences.append(f"It was not shown {subject}. The publisher waived that: {check.waiver}")
    return list(dict.fromkeys(sentences))


def claims(report: Report) -> Iterator[str]:
    """Each is Markdown of our own. Nothing that the source wrote goes in."""

    def held(*names: str) -> Check | None:
        """The last of these checks, if all of them held."""
        results = [findings.result_of(report, name) for name in names]
        if all(check and check.status in ("passed", "limited") for check in results):
            return results[-1]
        return None

    if held("chat", "chat_server"):
        ends = ", and the model ends its answers" if held("chat_stops") else ""
        yield f"**Chat.** llama-server writes the source's prompts{ends}."
    tools = held("tool_calls")
    if tools and not tools.limits:
        yield (
            "**Tools.** Send `tools` to llama-server's `/v1/chat/completions`. Calls come back in "
            "`tool_calls`, and a message with the role `tool` gives the model a result."
        )
    thinking = held("thinking")
    if thinking and (sentences := list(_thinking(thinking))):
        yield f"**Thinking.** {' '.join(sentences)}"
    if held("projector_outputs", "projector_loads"):
        yield "**Images.** The projector gives the source's image features, and llama-server loads it."
    if held("audio_outputs", "projector_loads"):
        yield "**Audio.** The projector gives the source's features for speech, and llama-server loads it."
    ranking = held("rerank_server")
    if ranking and not ranking.limits:
        yield "**Reranking.** llama-server's `/v1/rerank` puts the source's best passage first."
    if held("retrieval"):
        yield "**Retrieval.** Embeddings from llama-server's `/v1/embeddings` find the source's best passage."
    ollama = held("ollama")
    if ollama and not findings.ollama_obstacle(report):
        has_tools = bool(ollama.figures.get("tools") and tools and not tools.limits)
        yield _ollama(ollama, thinking, has_tools=has_tools, has_images=bool(held("ollama_images")))


def _thinking(check: Check) -> Iterator[str]:
    switch = check.figures.get("switch")
    if switch:
        is_on = check.figures["on_by_default"]
        setting = f'`"chat_template_kwargs": {{"{switch}": {"false" if is_on else "true"}}}`'
        yield f"It is {'on' if is_on else 'off'} by default in llama-server."
        yield f"To switch it {'off' if is_on else 'on'}, send {setting}."
    if check.figures.get("apart"):
        yield "The reasoning comes back in `reasoning_content`, apart from the answer."


def _ollama(check: Check, thinking: Check | None, *, has_tools: bool, has_images: bool) -> str:
    sentences = ["**Ollama.** With the Modelfile, it writes the source's prompts."]
    if not check.figures.get("conversations"):
        sentences = ["**Ollama.** With the Modelfile, it runs the model on plain text."]
    if has_tools:
        sentences.append("Tool calls work there too.")
    if has_images:
        sentences.append("It takes images.")
    if check.figures.get("thinking"):
        sentences.append("The reasoning comes back in `thinking`.")
        if thinking and thinking.figures.get("switch"):
            sentences.append('`"think": false` switches it off.')
    elif thinking:
        sentences.append("Its `think` option does not work with this model.")
    return " ".join(sentences)
