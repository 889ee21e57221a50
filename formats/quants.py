"""The names of llama.cpp's mixes: what `--quant` accepts and what file names end with."""

import re
from collections.abc import Iterable
from typing import Literal

from gguf.constants import LlamaFileType

from ..core.errors import UsageError, did_you_mean

# Each mix with its `llama_ftype`, which a header stores as `general.file_type`. PyPI's gguf lacks the pinned
# runtime's Q2_0, and lists NVFP4, which llama.cpp can load but not make.
FILE_TYPES = {
    kind.name.partition("_")[2]: int(kind)
    for kind in LlamaFileType
    if kind not in (LlamaFileType.GUESSED, LlamaFileType.MOSTLY_NVFP4)
} | {"Q2_0": 41}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# Up to these distances from the unquantized model, a card calls a file very close to it.
VERY_CLOSE_KL, VERY_CLOSE_COSINE = 0.04, 0.995
UNQUANTIZED = ("F32", "F16", "BF16")
# llama-quantize refuses these without an importance matrix.
NEED_IMATRIX = ("Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
# The usual larger mixes: a standard one, with its embedding and output head in Q8_0.
LARGE_MIXES = {
    "Q6_K_L": "Q6_K",
    "Q5_K_L": "Q5_K_M",
    "Q4_K_L": "Q4_K_M",
    "Q3_K_XL": "Q3_K_L",
    "Q2_K_L": "Q2_K",
}
LARGE_MIX_TYPES = {r"^(token_embd|output)\.weight": "Q8_0"}
LADDERS = {
    "SHORT": "Q8_0 Q6_K Q5_K_M Q4_K_M Q3_K_M",
    "MEDIUM": "Q8_0 Q6_K Q5_K_M Q5_K_S Q4_K_M Q4_K_S Q4_0 IQ4_XS Q3_K_L Q3_K_M Q3_K_S Q2_K",
    "FULL": "BF16 Q8_0 Q6_K_L Q6_K Q5_K_L Q5_K_M Q5_K_S Q4_K_L Q4_K_M Q4_1 Q4_K_S Q4_0 IQ4_NL IQ4_XS "
    "Q3_K_XL Q3_K_L Q3_K_M IQ3_M Q3_K_S IQ3_XS IQ3_XXS Q2_K_L Q2_K IQ2_M",
}
# The best file of a size in bytes, as in 4_5G_FIT, or of another mix's size, as in Q4_K_M_FIT.
FITTED = re.compile(rf"(\d+(?:_\d+)?[KMGT]?I?B?|{'|'.join(FILE_TYPES)})_FIT")
# `llama-server -hf` reads the first number in a file's tag as an int, and exits if it is none.
LARGEST_NUMBER_IN_TAG = 2**31 - 1
DEFAULT_QUANTS = ("Q8_0", "Q4_K_M")

Rounding = Literal["ggml", "compensated", "best"]
# A header has this key only if the rounding is not ggml's.
ROUNDING_KEY = "quantize.rounding"


def quant_name(typed: str, own_mixes: tuple[str, ...] = ()) -> str:
    """The standard spelling of a mix, or of one that the recipe defines."""
    name = typed.strip().upper()
    name = ALIASES.get(name, name)
    known = [*FILE_TYPES, *own_mixes]
    if name not in known and not FITTED.fullmatch(name):
        raise UsageError(
            f"{typed!r} is not a quant.", f"{did_you_mean(name, known)}The quants are {', '.join(known)}."
        )
    in_bytes = re.fullmatch(r"(\d+)B?_FIT", name)
    if in_bytes and int(in_bytes[1]) > LARGEST_NUMBER_IN_TAG:
        gigabytes, rest = divmod(int(in_bytes[1]), 10**9)
        return f"{gigabytes}_{rest:09}".rstrip("0").rstrip("_") + "G_FIT"
    return name


def quant_names(typed: Iterable[str], own_mixes: tuple[str, ...]) -> tuple[str, ...]:
    """Once each in standard spelling, with a ladder's quants in its place. A mix of one's own wins."""
    mixes = tuple(dict.fromkeys([*own_mixes, *LARGE_MIXES]))
    ladders = {name: quants.split() for name, quants in LADDERS.items() if name not in mixes}
    names = (name for word in typed for name in ladders.get(word.strip().upper(), [word]))
    return tuple(dict.fromkeys(quant_name(name, mixes) for name in names))


def fitted_name(size: int | str) -> str:
    text = str(size).replace(" ", "").upper()
    if not FITTED.fullmatch(name := f"{ALIASES.get(text, text).replace('.', '_')}_FIT"):
        raise UsageError(
            f"--fit is {size!r}, which is not a size.", "Write one such as 4.5G, or a quant such as Q4_K_M."
        )
    return name
