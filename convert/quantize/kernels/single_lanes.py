"""What searches in tables need: single lanes, operations across the lanes, and words in memory."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .lanes import FLOATS, I32, INTS, LANES, MASK


def _operation(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    return result(*arguments), lambda context, builder, signature, values: emit(builder, *values)


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I32.as_pointer())


def _lane_at(builder: Any, span: Any, lane: Any) -> Any:
    return builder.gep(builder.bitcast(span, span.type.pointee.element.as_pointer()), [lane])


def _peek(typing: Any, span: Any, lane: Any) -> Any:
    """One lane of a span's first item. Lanes past its last are those of the next items."""
    return _operation(
        span.item.scalar, (span, types.intp), lambda builder, *place: builder.load(_lane_at(builder, *place))
    )


def _poke(typing: Any, span: Any, lane: Any, value: Any) -> Any:
    def emit(builder: Any, span: Any, lane: Any, value: Any) -> None:
        builder.store(value, _lane_at(builder, span, lane))

    return _operation(types.void, (span, types.intp, span.item.scalar), emit)


def _multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Fused where the processor can, so not for results that must be ggml's."""

    def emit(builder: Any, *values: Any) -> Any:
        kind, name = ir.FunctionType(FLOATS.vector, [FLOATS.vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return _operation(FLOATS, (FLOATS,) * 3, emit)


def _least_lane(typing: Any, values: Any) -> Any:
    def emit(builder: Any, values: Any) -> Any:
        kind, name = ir.FunctionType(I32, [values.type]), f"llvm.vector.reduce.smin.v{LANES}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [values])

    return _operation(types.int32, (INTS,), emit)


def _lane_numbers(typing: Any) -> Any:
    return _operation(INTS, (), lambda builder: INTS.vector(list(range(LANES))))


def _set_lanes(typing: Any, mask: Any) -> Any:
    """A number with a bit for each lane that is true."""

    def emit(builder: Any, mask: Any) -> Any:
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

    return _operation(types.int64, (MASK,), emit)


def _lowest_bit(typing: Any, number: Any) -> Any:
    return _operation(
        types.int64, (types.int64,), lambda builder, number: builder.cttz(number, cgutils.true_bit)
    )


def _load_word(typing: Any, address: Any) -> Any:
    return _operation(
        types.int32, (types.intp,), lambda builder, address: builder.load(_word_at(builder, address))
    )


def _load_vector(typing: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.load(builder.inttoptr(address, INTS.vector.as_pointer()), align=4)

    return _operation(INTS, (types.intp,), emit)


def _store_vector(typing: Any, address: Any, values: Any) -> Any:
    def emit(builder: Any, address: Any, values: Any) -> None:
        builder.store(values, builder.inttoptr(address, INTS.vector.as_pointer()), align=4)

    return _operation(types.void, (types.intp, INTS), emit)


def _look_up(typing: Any, table: Any, places: Any) -> Any:
    def emit(builder: Any, table: Any, places: Any) -> Any:
        words = INTS.vector(ir.Undefined)
        for lane in map(I32, range(LANES)):
            place = builder.gep(_word_at(builder, table), [builder.extract_element(places, lane)])
            words = builder.insert_element(words, builder.load(place), lane)
        return words

    return _operation(INTS, (types.intp, INTS), emit)


peek, poke = intrinsic(_peek), intrinsic(_poke)
multiply_add, least_lane, lane_numbers = (
    intrinsic(_multiply_add),
    intrinsic(_least_lane),
    intrinsic(_lane_numbers),
)
set_lanes, lowest_bit = intrinsic(_set_lanes), intrinsic(_lowest_bit)
load_word, load_vector, look_up = intrinsic(_load_word), intrinsic(_load_vector), intrinsic(_look_up)
store_vector = intrinsic(_store_vector)
