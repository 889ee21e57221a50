"""The names of llama.cpp's mixes: what `--quant` accepts and what file names end with."""

from ..core.errors import UsageError, did_you_mean

# Each mix with its `llama_ftype`, which a header stores as `general.file_type`.
FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32,
    "Q8_0": 7, "Q5_1": 9, "Q5_0": 8, "Q4_1": 3, "Q4_0": 2, "Q2_0": 41, "Q1_0": 40,
    "Q6_K": 18, "Q5_K_M": 17, "Q5_K_S": 16, "Q4_K_M": 15, "Q4_K_S": 14,
    "Q3_K_L": 13, "Q3_K_M": 12, "Q3_K_S": 11, "Q2_K": 10, "Q2_K_S": 21,
    "IQ4_NL": 25, "IQ4_XS": 30, "IQ3_M": 27, "IQ3_S": 26, "IQ3_XS": 22, "IQ3_XXS": 23,
    "IQ2_M": 29, "IQ2_S": 28, "IQ2_XS": 20, "IQ2_XXS": 19, "IQ1_M": 31, "IQ1_S": 24,
    "TQ2_0": 37, "TQ1_0": 36, "MXFP4_MOE": 38,
}  # fmt: skip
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
