"""`verify`: a few steps of the user's job beside plain Transformers. `check`: this machine, with no job."""
