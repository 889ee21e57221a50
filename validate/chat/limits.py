"""What llama.cpp does to chats, stopping and infill that no file can mend."""

from ..vocab.limits import RuntimeLimit

CHAT_OVERRIDE = RuntimeLimit(
    "chat_override", "The source's class changes chats in its own code. llama.cpp has only the template."
)
CHAT_BOS = RuntimeLimit(
    "chat_bos", "The source adds BOS to plain text but not to a chat. llama.cpp adds it to both."
)
CHAT_EOS = RuntimeLimit(
    "chat_eos", "This embedding model adds EOS to plain text but not to a chat. llama.cpp adds it to both."
)
SERVER_TOOLS = RuntimeLimit(
    "server_tools",
    "llama-server rewrites tools and calls: it moves and drops keys, writes 10.0 as 10 and parses arguments.",
)
SERVER_CONTENT = RuntimeLimit(
    "server_content", "llama-server joins text parts with line ends, and writes null content as empty text."
)
SERVER_REASONING = RuntimeLimit(
    "server_reasoning", "llama-server hands an answer's reasoning to this template in another form."
)
SERVER_DEFAULTS = RuntimeLimit(
    "server_defaults",
    "llama-server always sets enable_thinking, and leaves add_generation_prompt unset when it is false.",
)
SERVER_LAST_TURN = RuntimeLimit(
    "server_last_turn", "llama-server closes a finished chat's last answer as it closes the earlier ones."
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
