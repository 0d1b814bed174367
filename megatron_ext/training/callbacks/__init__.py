"""What happens around the steps: profiling, saving, evaluating, logging, stopping, and the user's own code."""
