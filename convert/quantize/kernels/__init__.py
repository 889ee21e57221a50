"""Vectorized quantizers that write the same bytes as ggml's.

ggml searches for each block's scales in scalar code, and its bytes depend on the order of every rounding.
Here each SIMD lane holds a whole block and does ggml's operations in ggml's order. Branches become selects,
and nothing is fused or reassociated. So an expression's form is part of its meaning: `w * x * l` is not
`w * (x * l)`.
"""
