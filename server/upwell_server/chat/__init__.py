"""The `chat` model: messages, the window, and where conversations are kept."""
