"""One file a command. Each turns its arguments into a request, calls stages, and returns a result."""
