"""Measuring anyone's files against one baseline."""
