"""Chat templates: rendering them in a sandbox, and what their behaviour says about tokens."""
