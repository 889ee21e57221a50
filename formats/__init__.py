"""What ggufpress reads and writes: GGUF headers, reports and manifests."""
