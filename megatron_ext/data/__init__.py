"""From users' files to microbatches."""
