"""The two ways a command fails."""


class InputError(ValueError):
    """Bad data, model or options (exit status 2). The message gives the value, the rule and a fix."""


class RunError(RuntimeError):
    """A run that started and then failed (exit status 1)."""
