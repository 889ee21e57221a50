"""One file for each check. `gate.py` finds the `CHECK` that each declares."""
