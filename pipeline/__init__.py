"""The stages in order, and the Python API."""
