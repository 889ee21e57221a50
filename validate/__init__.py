"""The gate: what libllama does with a file, judged against the source."""
