"""One file a command. `main.py` finds the command that each declares."""
