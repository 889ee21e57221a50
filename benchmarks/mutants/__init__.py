"""Faults that are generated and planted, to measure what share of them the gate catches."""
