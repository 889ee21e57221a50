"""What the architectures are written with: the mapper, and the parts that families share."""
