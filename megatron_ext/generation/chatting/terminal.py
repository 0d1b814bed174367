"""Read a user's lines, and write a model's text so that it cannot drive the terminal."""

import sys
from contextlib import suppress

from megatron_ext.util.errors import InputError
from megatron_ext.util.terminal import ErrorStream
from megatron_ext.util.text import printable

_PROMPT = ">>> "
_CONTINUATION = "... "


class Terminal:
    """A terminal is standard input and output. Only answers go to standard output, unless a person reads it."""

    def __init__(self) -> None:
        if sys.stdin is None:
            raise InputError(
                "standard input is closed", "run chat in a terminal, or pipe the questions to it"
            )
        self.is_interactive = sys.stdin.isatty()
        if self.is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  # `input` then edits lines, and recalls earlier ones

    def _line(self, prompt: str) -> str:
        if not self.is_interactive:
            return input()
        if sys.stdout.isatty():
            return input(prompt)
        print(prompt, end="", file=ErrorStream(), flush=True)
        return input()

    def read(self) -> str | None:
        """Return the next message, which goes on after a line that ends in a backslash, or None at the end of input."""
        lines: list[str] = []
        while not lines or lines[-1].endswith("\\"):
            try:
                lines.append(self._line(_CONTINUATION if lines else _PROMPT).removesuffix("\r"))
            except EOFError:
                self.end_prompt()
                break
            except UnicodeDecodeError:
                raise InputError(f"the message is not {sys.stdin.encoding} text", "convert it") from None
        return "\n".join(line.removesuffix("\\") for line in lines) if lines else None

    def end_prompt(self) -> None:
        if self.is_interactive:
            print(file=ErrorStream(), flush=True)

    def write(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
