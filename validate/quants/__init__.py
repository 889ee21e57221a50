"""The checks of each written quant: that it loads, holds the right tensors and is as good as its size."""
