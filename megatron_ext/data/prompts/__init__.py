"""Read rows as prompts to answer, and turn sampled tokens back into turns and rows."""
