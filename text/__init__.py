"""The model's own tokenizer, chat templates and infill."""
