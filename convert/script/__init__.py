"""Architectures with no file here, and vision projectors, by way of llama.cpp's own script."""
