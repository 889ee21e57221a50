"""Candidate encodings of a tokenizer as GGUF keys."""
