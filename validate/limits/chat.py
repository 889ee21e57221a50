"""What llama.cpp does to chats, stopping and infill that no file can fix."""

from .definition import RuntimeLimit

CHAT_OVERRIDE = RuntimeLimit(
    "chat_override", "The source's class changes chats in its own code. llama.cpp has only the template."
)
CHAT_BOS = RuntimeLimit(
    "chat_bos", "The source adds BOS to plain text but not to a chat. llama.cpp adds it to both."
)
CHAT_EOS = RuntimeLimit(
    "chat_eos", "This embedding model adds EOS to plain text but not to a chat. llama.cpp adds it to both."
)
STOP_SLOTS = RuntimeLimit("stop_slots", "GGUF has too few slots for all of the source's stop tokens.")
STOP_BY_SPELLING = RuntimeLimit(
    "stop_by_spelling",
    "llama.cpp stops on a token that is ordinary text in the source, because of its spelling.",
)
INFILL_SPACE = RuntimeLimit(
    "infill_space",
    "llama-server's /infill puts a space before the suffix, which the model was not trained on. "
    "Send the ids to /completion instead; `ggufpress count --ids` prints them.",
)
INFILL_ORDER = RuntimeLimit(
    "infill_order", "The suffix comes first, and llama-server does that only when started with --spm-infill."
)
