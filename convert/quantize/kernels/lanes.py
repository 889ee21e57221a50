"""SIMD values for numba: `LANES` floats, integers or truth values that act as one number.

A Python number beside such a value is first rounded to the value's 32-bit type, like a C literal with `f`.
A span points at consecutive values; it can be indexed, and `span + n` starts `n` values later.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

# LLVM maps 16 lanes to one AVX-512 register, two of AVX2 or four of NEON. Several registers at a time hide
# the latency of the running sums.
LANES = 16

# Kernels are typed by numba, when they compile. These names are for the reader.
Floats: TypeAlias = Any
Ints: TypeAlias = Any
Span: TypeAlias = Any

# Division by zero must give infinity, as in C. `njit` would compile a routine anew for each constant that it
# is called with, although LLVM folds those in anyway.
routine: Callable[[Callable[..., Any]], Any] = register_jitable(
    error_model="numpy", no_cfunc_wrapper=True, forceinline=True
)


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, element: Any) -> None:
        super().__init__(f"{scalar}x{LANES}")
        self.scalar, self.vector = scalar, ir.VectorType(element, LANES)


class SpanType(types.Type):  # type: ignore[misc]
    def __init__(self, item: LanesType) -> None:
        super().__init__(f"span_of_{item}")
        self.item = item


I32 = ir.IntType(32)
FLOATS = LanesType(types.float32, ir.FloatType())
INTS = LanesType(types.int32, I32)
MASK = LanesType(types.boolean, ir.IntType(1))
FLOAT_SPAN, INT_SPAN = SpanType(FLOATS), SpanType(INTS)

register_model(LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))
register_model(SpanType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, kind.item.vector.as_pointer())
)


def _spread(context: Any, builder: Any, value: Any, given: Any, wanted: LanesType) -> Any:
    if given == wanted:
        return value
    scalar = context.cast(builder, value, given, wanted.scalar)
    first = builder.insert_element(wanted.vector(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS.vector(None))


def _common(*operands: Any) -> LanesType | None:
    """The one lanes type among operands that are otherwise numbers."""
    kinds = {operand for operand in operands if not isinstance(operand, types.Number)}
    return kind if len(kinds) == 1 and isinstance(kind := kinds.pop(), LanesType) else None


def _binary(function: Any, emit: Callable[..., Any], result: LanesType | None = None) -> None:
    type_callable(function)(lambda _: lambda left, right: (kind := _common(left, right)) and (result or kind))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind: Any = _common(*signature.args)
        operands = [
            _spread(context, builder, *pair, kind) for pair in zip(values, signature.args, strict=True)
        ]
        return emit(builder, kind == FLOATS, *operands)

    for pair in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
        lower_builtin(function, *pair)(lower)


def _arithmetic(name: str, on_floats: str, on_ints: str) -> None:
    def emit(builder: Any, floats: bool, left: Any, right: Any) -> Any:
        return getattr(builder, on_floats if floats else on_ints)(left, right)

    _binary(getattr(operator, f"__{name}__"), emit)
    _binary(getattr(operator, f"__i{name}__"), emit)


def _comparison(function: Any, symbol: str) -> None:
    def emit(builder: Any, floats: bool, left: Any, right: Any) -> Any:
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered  # As C treats NaN.
        return (on_floats if floats else builder.icmp_signed)(symbol, left, right)

    _binary(function, emit, MASK)


def _unary(function: Any, given: LanesType, result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    type_callable(function)(lambda _: lambda value: result if value == given else None)
    lower_builtin(function, given)(lambda context, builder, signature, values: emit(builder, *values))
    return function


def _primitive(given: LanesType, result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    return _unary(lambda value: None, given, result, emit)


def _llvm(name: str) -> Callable[[Any, Any], Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(value.type, [value.type])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, [value])

    return emit


def _any_set(builder: Any, mask: Any) -> Any:
    bits = builder.bitcast(mask, ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


_arithmetic("add", "fadd", "add")
_arithmetic("sub", "fsub", "sub")
_arithmetic("mul", "fmul", "mul")
_arithmetic("truediv", "fdiv", "")
_arithmetic("and", "", "and_")
_arithmetic("or", "", "or_")
_arithmetic("lshift", "", "shl")
_arithmetic("rshift", "", "ashr")
_comparison(operator.lt, "<")
_comparison(operator.gt, ">")
_comparison(operator.eq, "==")
_comparison(operator.ne, "!=")
_unary(operator.neg, FLOATS, FLOATS, lambda builder, value: builder.fneg(value))
_unary(operator.invert, MASK, MASK, lambda builder, value: builder.not_(value))
_unary(abs, FLOATS, FLOATS, _llvm("fabs"))

sqrt = _primitive(FLOATS, FLOATS, _llvm("sqrt"))
rint = _primitive(FLOATS, FLOATS, _llvm("rint"))
any_lane = _primitive(MASK, types.boolean, _any_set)
to_floats = _primitive(INTS, FLOATS, lambda builder, value: builder.sitofp(value, FLOATS.vector))
to_ints = _primitive(FLOATS, INTS, lambda builder, value: builder.fptosi(value, INTS.vector))
bits_of = _primitive(FLOATS, INTS, lambda builder, value: builder.bitcast(value, INTS.vector))
from_bits = _primitive(INTS, FLOATS, lambda builder, value: builder.bitcast(value, FLOATS.vector))


def _splat(kind: LanesType) -> Any:
    def typed(typing: Any, number: Any) -> Any:
        return kind(number), lambda context, builder, _, values: _spread(
            context, builder, values[0], number, kind
        )

    return intrinsic(typed)


def _stack_span(kind: SpanType) -> Any:
    def typed(typing: Any, length: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return cgutils.alloca_once(builder, kind.item.vector, size=length.literal_value)

        return (kind(length), emit) if isinstance(length, types.IntegerLiteral) else None

    return intrinsic(prefer_literal=True)(typed)


floats, ints = _splat(FLOATS), _splat(INTS)
float_span, int_span = _stack_span(FLOAT_SPAN), _stack_span(INT_SPAN)


def _where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    kind: Any = _common(chosen, otherwise)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_spread(context, builder, *pair, kind) for pair in pairs))

    return kind and (kind(mask, chosen, otherwise), emit)


where = intrinsic(_where)


def _span_operation(function: Any, result: Callable[[SpanType], Any], emit: Callable[..., Any]) -> None:
    def typed(span: Any, index: Any, value: Any = None) -> Any:
        return result(span) if isinstance(span, SpanType) and value in (None, span.item) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, builder.gep(values[0], [values[1]]), *values[2:])

    type_callable(function)(lambda _: typed)
    lower_builtin(function, SpanType, types.Integer, types.VarArg(LanesType))(lower)


_span_operation(operator.add, lambda span: span, lambda builder, place: place)
_span_operation(operator.getitem, lambda span: span.item, lambda builder, place: builder.load(place))
_span_operation(
    operator.setitem, lambda span: types.none, lambda builder, place, value: builder.store(value, place)
)
