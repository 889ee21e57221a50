"""From a checkpoint to GGUF tensors and vocabularies."""
