"""The names of llama.cpp's mixes: what `--quant` accepts and what file names end with."""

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
UNQUANTIZED = ("F32", "F16", "BF16")
DEFAULT_QUANTS = ("Q8_0", "Q4_K_M")


def quant_name(typed: str, own_mixes: tuple[str, ...] = ()) -> str:
    """The standard spelling of a mix, or of one that the recipe defines."""
    name = typed.strip().upper()
    name = ALIASES.get(name, name)
    known = [*FILE_TYPES, *own_mixes]
    if name not in known:
        raise UsageError(
            f"{typed!r} is not a quant.", f"{did_you_mean(name, known)}The quants are {', '.join(known)}."
        )
    return name
