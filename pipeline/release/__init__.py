"""What a release holds, what each part is made from, and what of it is stale."""
