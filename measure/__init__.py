"""Running a file on a text, and comparing it with a baseline. The gate and the search for types use it."""
