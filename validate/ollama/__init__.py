"""From the source's Jinja template to a Go template for Ollama, which does not run Jinja."""
