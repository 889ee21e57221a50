"""The checks of chats, stopping, reasoning tags and infill."""
