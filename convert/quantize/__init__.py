"""From mapped tensors to the bytes of each output."""
