"""One TOML file for each model, and their schema."""
