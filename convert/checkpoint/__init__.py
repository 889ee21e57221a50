"""Reading a checkpoint's config and tensors."""
