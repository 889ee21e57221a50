"""Reading the files of texts, chats and training rows that users give."""
