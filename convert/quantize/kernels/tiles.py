"""Turning rows into tiles of one block a lane, calling a kernel on each, and storing its bytes.

A kernel takes three spans: the weights, their importance values, and the block, with a byte in each item.
Memory is passed as addresses, so the compiled code needs nothing of Python or of numba's arrays.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .arithmetic import from_half
from .lanes import (
    FLOAT_SPAN,
    I32,
    INT_SPAN,
    INTS,
    LANES,
    Span,
    bits_of,
    float_span,
    floats,
    from_bits,
    int_span,
    routine,
)

F32, F16, BF16 = range(3)
# Room for any block's weights or bytes.
TILE = 256

KERNEL_SIGNATURE = types.void(FLOAT_SPAN, FLOAT_SPAN, INT_SPAN)
# Every kernel is called with a codebook's address too. In C, a function may ignore its last arguments.
GRID_KERNEL_SIGNATURE = types.void(*KERNEL_SIGNATURE.args, types.intp)


def _words(builder: Any, address: Any, stride: Any) -> list[Any]:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    places = [builder.gep(start, [builder.mul(stride, stride.type(lane))]) for lane in range(LANES)]
    return [builder.bitcast(place, I32.as_pointer()) for place in places]


def _typed_gather(typing: Any, address: Any, stride: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = INTS.vector(ir.Undefined)
        for lane, place in enumerate(_words(builder, *values)):
            words = builder.insert_element(words, builder.load(place, align=1), I32(lane))
        return words

    return INTS(types.intp, types.intp), emit


def _typed_scatter(typing: Any, address: Any, stride: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for lane, place in enumerate(_words(builder, *values[:2])):
            builder.store(builder.extract_element(values[2], I32(lane)), place, align=1)

    return types.void(types.intp, types.intp, INTS), emit


def _typed_call(typing: Any, kernel: Any, x: Any, importance: Any, block: Any, book: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.IntType(8).as_pointer(), [span.type for span in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.intp, *GRID_KERNEL_SIGNATURE.args), emit


# Four bytes for each lane, `stride` bytes apart.
_gather, _scatter = intrinsic(_typed_gather), intrinsic(_typed_scatter)
_call = intrinsic(_typed_call)


@routine
def _load(address: int, stride: int, stored: int, count: int, tile: Span) -> None:
    if stored == F32:
        for i in range(count):
            tile[i] = from_bits(_gather(address + 4 * i, stride))
        return
    for i in range(0, count, 2):
        pair = _gather(address + 2 * i, stride)
        if stored == BF16:
            tile[i], tile[i + 1] = from_bits(pair << 16), from_bits(pair >> 16 << 16)
        else:
            tile[i], tile[i + 1] = from_half(pair), from_half(pair >> 16)


@routine
def _store(address: int, size: int, block: Span) -> None:
    for start in range(0, size, 4):
        at = min(start, size - 4)
        word = (
            block[at] & 0xFF
            | (block[at + 1] & 0xFF) << 8
            | (block[at + 2] & 0xFF) << 16
            | block[at + 3] << 24
        )
        _scatter(address + at, size, word)


def run_tiles(
    kernel: int,
    book: int,
    source: int,
    stored: int,
    blocks: int,
    block_weights: int,
    importance: int,
    row_blocks: int,
    variances: int,
    target: int,
    block_bytes: int,
) -> None:
    """Quantize at least `LANES` blocks. The last tile overlaps the one before it, so none is partly filled.

    `importance`, unless null, runs `LANES` blocks past a row's end. `variances`, unless null, has a value
    for each block, which the kernel gets after its importance values.
    """
    x, weights, block = float_span(TILE), float_span(TILE), int_span(TILE)
    stride = block_weights * (4 if stored == F32 else 2)
    for start in range(0, blocks, LANES):
        first = min(start, blocks - LANES)
        _load(source + first * stride, stride, stored, block_weights, x)
        if importance:
            _load(
                importance + first % row_blocks * block_weights * 4,
                block_weights * 4,
                F32,
                block_weights,
                weights,
            )
        if variances:
            weights[block_weights] = from_bits(_gather(variances + first * 4, 4))
        _call(kernel, x, weights, block, book)
        _store(target + first * block_bytes, block_bytes, block)


def row_variances(source: int, stored: int, rows: int, width: int, target: int) -> None:
    """The mean square of at least `LANES` rows, summed in ggml's order."""
    x = float_span(TILE)
    size = 4 if stored == F32 else 2
    for start in range(0, rows, LANES):
        first, total = min(start, rows - LANES), floats(0)
        for column in range(0, width, 32):
            _load(source + (first * width + column) * size, width * size, stored, 32, x)
            for i in range(32):
                total += x[i] * x[i]
        _scatter(target + first * 4, 4, bits_of(total / width))
