"""Errors, atomic files, child processes, progress events and the protocols between stages."""
