"""The stages of a build. `run.py` alone knows their order."""
