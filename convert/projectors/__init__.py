"""Vision towers as libmtmd wants them: one file for each kind, with its `MODEL_TYPES` and `map_tower`."""
