"""Token counts for prompts, chats and completions."""
