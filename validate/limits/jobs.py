"""Limits in what a client gets from a served file. The checks that meet them describe the case."""

from .definition import RuntimeLimit

AUDIO_PREPARATION = RuntimeLimit(
    "audio_preparation", "llama.cpp pads a sound, or puts tokens around it, otherwise than the source does."
)
DEFAULT_PROMPT = RuntimeLimit(
    "default_prompt",
    "sentence-transformers writes a prompt before each text by default, and llama.cpp cannot.",
)
IMAGE_PREPROCESSING = RuntimeLimit(
    "image_preprocessing", "llama.cpp scales or pads images otherwise than the source does."
)
IMAGE_TOKENS = RuntimeLimit(
    "image_tokens", "llama.cpp puts other tokens around an image than the source does."
)
TOOLS_IN_TEMPLATE = RuntimeLimit(
    "tools_in_template", "Tool calling does not work with this model's own chat template."
)
TOOLS_IN_SERVER = RuntimeLimit("tools_in_server", "Tool calling does not work in llama-server.")
THOUGHTS_IN_ANSWER = RuntimeLimit(
    "thoughts_in_answer", "llama-server returns the model's reasoning as a part of its answer."
)
OLLAMA_IDS = RuntimeLimit("ollama_ids", "Ollama splits some text into other tokens than the source does.")
