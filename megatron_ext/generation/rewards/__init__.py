"""Reward answers: by a built-in rule, by a function of the user's, or by a reward model."""
