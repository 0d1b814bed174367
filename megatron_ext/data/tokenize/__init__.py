"""From records to tokens, with the trained ones marked."""
