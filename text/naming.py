"""Which tokens are BOS, EOS and the like, and which of them frame a text."""

from collections.abc import Mapping

from ..core.errors import SourceError, UsageError, did_you_mean
from ..core.tokenizer import Definition
from ..recipes.tokenizer_table import TokenizerTable
from .engines.engine import Engine, Framing
from .settings import CONFIG, Settings

# What the classes of transformers call them where the config is silent.
CUSTOMARY = {
    "bos": ("<s>", "<bos>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "<|endoftext|>"),
    "unk": ("<unk>", "[UNK]"),
    "sep": ("[SEP]",),
    "pad": ("<pad>", "[PAD]"),
    "cls": ("[CLS]",),
    "mask": ("<mask>", "[MASK]"),
}
CLASSES_WITHOUT_DEFAULTS = ("PreTrainedTokenizerFast", "TokenizersBackend")


def name_tokens(
    definition: Definition, settings: Settings, table: TokenizerTable
) -> tuple[dict[str, str], dict[str, int]]:
    """The names that templates see, and the ids by role."""
    named = dict(settings.named)
    ids = {}
    for role in CUSTOMARY:
        key = f"{role}_token"
        chosen = getattr(table, key, None)
        if chosen:
            named[key] = definition.tokens[recipe_token(definition, chosen, f"tokenizer.{key}")]
        text = named.get(key) or _implied(definition, settings, role)
        if text in definition.ids:
            ids[role] = definition.ids[text]
            # An explicit null in the config keeps the name from templates.
            if key not in settings.config and settings.class_name not in CLASSES_WITHOUT_DEFAULTS:
                named[key] = text
    return named, ids


def recipe_token(definition: Definition, text: str, key: str) -> int:
    """The id of a token that the recipe names under `key`."""
    if text not in definition.ids:
        hint = did_you_mean(text, (token.text for token in definition.added))
        raise UsageError(f"{key} names {text!r}, which is no token of the source.", f"{hint}Fix the recipe.")
    return definition.ids[text]


def choose_framing(
    engine: Engine, flags: Mapping[str, object], ids: Mapping[str, int], table: TokenizerTable
) -> tuple[Framing, list[str]]:
    """The recipe wins over the config's `flags`, and they win over the engine. Notes say where they did."""
    sides, overruled = [], []
    for role, own, chosen in zip(("bos", "eos"), engine.framing, (table.add_bos, table.add_eos), strict=True):
        flag = flags.get(f"add_{role}_token")
        wanted = chosen if chosen is not None else flag if isinstance(flag, bool) else bool(own)
        if wanted and not own and role not in ids:
            raise SourceError(
                f"A {role.upper()} token is to be added to each text, but the source names none.",
                f"Set {role}_token or add_{role} in the recipe's [tokenizer] table.",
            )
        replaced = wanted and (not own or getattr(table, f"{role}_token") is not None)
        sides.append((ids[role],) if replaced else own if wanted else ())
        if chosen is None and wanted != bool(own):
            overruled.append(
                f"add_{role}_token is {str(wanted).lower()} in {CONFIG}, but the post-processor of "
                f"tokenizer.json adds {'no' if wanted else 'its'} {role.upper()} token; {CONFIG} wins, "
                f"unless the recipe sets add_{role}."
            )
    return (sides[0], sides[1]), overruled


def _implied(definition: Definition, settings: Settings, role: str) -> str:
    if role == "unk" and definition.unknown_id is not None:
        return definition.tokens[definition.unknown_id]
    given = settings.model.get(f"{role}_token_id")
    token_id = given[0] if isinstance(given, list) and given else given
    if isinstance(token_id, int) and 0 <= token_id < len(definition.tokens):
        return definition.tokens[token_id]
    markup = {token.text for token in definition.added if token.special}
    return next((text for text in CUSTOMARY[role] if text in markup), "")
