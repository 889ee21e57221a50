"""GGUF files that others published: finding them, diagnosing them, and giving them a new header."""
