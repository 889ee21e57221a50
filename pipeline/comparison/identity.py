"""Whether a file is of the model that it is compared with. Its distance would mean nothing otherwise."""

from collections.abc import Sequence

import numpy as np

from ...convert.gguf_source import map_gguf
from ...core.tokenizer import Tokenizer
from ...formats import vocab as keys
from ...formats.gguf_set import GgufSet
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...runtime.ggml import widen
from ...validate.checks.read_back import CHECK as READ_BACK
from ...validate.subject import SharedWork, Subject

# Converters spell a few added tokens otherwise, and fill the gaps between ids in their own ways.
MOST_OTHER_TOKENS = 0.001
NORMS_COMPARED = 4
# What a way through BF16 can change.
NORM_TOLERANCE = 2**-7


def other_vocabulary(file: GgufSet, tokens: Sequence[str], tokenizer: Tokenizer) -> str:
    """How the file's tokens differ from these, or nothing."""
    added = {token.id for token in tokenizer.added_tokens}
    ordinary = [
        n for n, token in enumerate(tokenizer.definition.tokens[: len(tokens)]) if token and n not in added
    ]
    own = file.header.get(keys.TOKENS, ())
    others = [n for n in ordinary if n >= len(own) or own[n] != tokens[n]]
    if len(others) > MOST_OTHER_TOKENS * len(ordinary):
        return f"{len(others):,} of the model's {len(ordinary):,} ordinary tokens differ in it."
    return ""


def other_sizes(file: GgufSet, model: MappedModel) -> str:
    """From the header alone."""
    own = map_gguf(file).without_prediction_layers()
    if own.architecture != model.architecture:
        return f"Its architecture is {own.architecture:.60}, not {model.architecture}."
    layers, expected = (each.setting("block_count") for each in (own, model.without_prediction_layers()))
    if layers != expected:
        return f"It has {layers} layers, not {expected}."
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}
    for tensor in own.tensors:
        if tensor.name in shapes and np.prod(tensor.shape) != np.prod(shapes[tensor.name]):
            return f"Its {tensor.name} has the shape {tensor.shape}, not {shapes[tensor.name]}."
    return ""


def other_norms(file: GgufSet, model: MappedModel) -> str:
    """No quant rounds these, and a full fine-tune changes them. This reads a few kilobytes."""
    expected = {tensor.name: tensor for tensor in model.tensors if tensor.name.endswith("_norm.weight")}
    for tensor in [t for t in map_gguf(file).tensors if t.name in expected][:NORMS_COMPARED]:
        found, wanted = (widen(each.read(0, each.rows)).ravel() for each in (tensor, expected[tensor.name]))
        if not np.allclose(found, wanted, rtol=NORM_TOLERANCE, atol=1e-6):
            return f"Its {tensor.name} holds other weights than the model's."
    return ""


def other_weights(output: Output, subject: Subject) -> str:
    """As the gate reads a file back. That also finds an adapter which was merged in."""
    subject = subject.with_built(metadata=output.headers[0].metadata).with_outputs([output])
    with SharedWork(subject) as work:
        checks = READ_BACK.run(subject, work)
    return next((check.summary for check in checks if check.status == "failed"), "")
