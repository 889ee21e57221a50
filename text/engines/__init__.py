"""One engine for each kind of tokenizer file."""
