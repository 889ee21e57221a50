"""The source in transformers, one weight at a time. Nothing here imports the converter."""
