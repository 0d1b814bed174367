"""From shards to samples, steps and microbatches."""
