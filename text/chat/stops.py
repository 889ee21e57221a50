"""Which tokens must stop generation, and which of GGUF's few slots each one gets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...core.tokenizer import Tokenizer

# libllama stops on these whatever a file says, so they need no slot. A test asks the library.
STOP_SPELLINGS = frozenset({
    "</s>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "[e~[", "<end_of_turn>", "<end_of_utterance>", "<eos>",
    "<turn|>", "<|call|>", "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>",
    "<|eot|>", "<|eot_id|>", "<|flush|>", "<|ifm|im_end|>", "<|im_end|>", "<|return|>",
    "<|tool_response>", "<｜end▁of▁sentence｜>",
})  # fmt: skip

END_SLOTS = ("eot", "eom")


@dataclass(frozen=True)
class Stops:
    """`reasons` says why each id must stop generation. No slot was free for those `left_over`."""

    reasons: Mapping[int, str] = field(default_factory=dict)
    slots: Mapping[str, int] = field(default_factory=dict)
    left_over: tuple[int, ...] = ()


def describe(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    tokens = tokenizer.definition.tokens
    return ", ".join(f"{tokens[i]} ({i})" if 0 <= i < len(tokens) else str(i) for i in ids)


def listed_eos(files: SourceFiles, tokenizer: Tokenizer) -> tuple[dict[int, str], list[str]]:
    """The ids that the source calls EOS, each with where it says so; and notes on those that cannot be."""
    added = {token.id for token in tokenizer.added_tokens}
    generation = _eos_ids(files, "generation_config.json")
    reasons, notes = {}, []
    for name, ids in (
        ("generation_config.json", generation),
        ("config.json", _eos_ids(files, "config.json")),
    ):
        for token in ids:
            if not 0 <= token < len(tokenizer.definition.tokens):
                notes.append(f"eos_token_id {token} in {name} is no token, and is ignored.")
            elif generation and token not in generation and token not in added:
                # A class's default, left behind when the tokenizer changed. transformers ignores it too.
                shown = describe(tokenizer, [token])
                notes.append(f"{name} calls the ordinary token {shown} EOS; generation_config.json wins.")
            elif token not in reasons:
                reasons[token] = f"{name} lists it as EOS"
    return reasons, notes


def _eos_ids(files: SourceFiles, name: str) -> list[int]:
    config = read_json(files, name)
    value = config.get("eos_token_id")
    if value is None and isinstance(config.get("text_config"), dict):
        value = config["text_config"].get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise SourceError(
            f"eos_token_id in {name} is {str(value)[:80]}.", "Make it a token id or a list of token ids."
        )
    return ids


def assign_slots(tokenizer: Tokenizer, reasons: Mapping[int, str], spare: Sequence[str]) -> Stops:
    """`reasons` has the most important ids first. `spare` are further slots whose tokens stop generation."""
    if not reasons:
        return Stops()
    # The EOS slot has other duties: it closes a framed text, and templates read it as `eos_token`.
    closing = tokenizer.framing[1]
    eos = closing[-1] if closing else tokenizer.special_ids.get("eos", next(iter(reasons)))
    slots = {} if closing else {"eos": eos}
    others = [token for token in reasons if token != eos]
    needy = [token for token in others if tokenizer.definition.tokens[token] not in STOP_SPELLINGS]
    if len(others) > len(END_SLOTS):
        others = (
            needy + [token for token in others if token not in needy][: max(0, len(END_SLOTS) - len(needy))]
        )
    free = [*END_SLOTS, *spare]
    return Stops(reasons, slots | dict(zip(free, others, strict=False)), tuple(others[len(free) :]))
