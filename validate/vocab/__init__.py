"""Proving a vocabulary in libllama, and choosing one by that proof."""
