"""What llama.cpp does differently from a source, whatever the file. Each limit is one entry."""
