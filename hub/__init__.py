"""Sources and destinations: the Hugging Face Hub and folders."""
