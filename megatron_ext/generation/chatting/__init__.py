"""Hold a conversation in a terminal, for `chat`."""
