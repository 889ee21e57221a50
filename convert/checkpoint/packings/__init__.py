"""One file for each way of storing quantized weights. `packing.py` finds the `PACKING` that each declares."""
