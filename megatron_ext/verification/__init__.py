"""`verify`: a few steps of the user's job beside plain Transformers."""
