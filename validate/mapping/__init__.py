"""Proof that the mapped tensors and hyperparameters compute what the source computes."""
