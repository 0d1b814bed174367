"""Load a user's function or class that this run's flags, YAML file or call name. No stored file can name one."""

import hashlib
import inspect
import io
import marshal
import os
import pickle
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from megatron_ext.util.errors import InputError

_LARGEST_FILE = 1 << 20  # bytes
_running: set[str] = set()  # the files whose top level has not yet ended


@cache
def _run_file(path: str, source: bytes) -> ModuleType:
    """Run a user's file as a module, once in each process. The file may import the files beside it."""
    module = ModuleType(f"user_code_{zlib.crc32(os.fsencode(path)):x}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    folder = str(Path(path).parent)
    sys.path.append(folder)  # last, so that a neighbour called random.py replaces nothing
    _running.add(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        _running.remove(path)
        sys.path.reverse()
        sys.path.remove(folder)
        sys.path.reverse()
    return module


def _definition(value: object) -> object:
    """Return the function or class behind a callable: unwrap partials and decorators, or take an instance's class."""
    while isinstance(value, partial):
        value = value.func
    return inspect.unwrap(value) if inspect.isroutine(value) or inspect.isclass(value) else type(value)


def _place(value: object) -> tuple[str, int | None]:
    """Return the file and line where a function, a class or an object's class is written, if Python knows."""
    definition = _definition(value)
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    for member in members:
        code = getattr(member, "__code__", None)
        # Not the methods that a decorator or `dataclass` wrote.
        if code and (member is definition or code.co_qualname == getattr(member, "__qualname__", "")):
            return code.co_filename, code.co_firstlineno
    return getattr(inspect.getmodule(definition), "__file__", None) or "your code", None


def _described(value: object) -> list[object]:
    """Return the source of a callable, and the plain values that a partial, a closure or an instance holds for it.

    A pickle cannot stand for it, since its bytes differ from one process to the next.
    """
    settings: list[object] = []
    while isinstance(value, partial):
        settings += [*value.args, *value.keywords, *value.keywords.values()]
        value = value.func
    with suppress(ValueError):  # a cell may be empty
        settings += [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    settings += getattr(getattr(value, "__self__", value), "__dict__", {}).values()
    definition: Any = _definition(value)
    try:
        source = inspect.getsource(definition)
    except (OSError, TypeError):  # it was typed at a prompt
        code = getattr(definition, "__code__", None)
        source = code.co_code.hex() if code else ""
        settings += [*code.co_consts, *code.co_names] if code else []
    return [source, *(repr(each) for each in settings if isinstance(each, str | int | float))]


def _pickled(value: object) -> bytes:
    import cloudpickle  # ranks do not run the caller's script, so its definitions must travel by value

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: object) -> object:
            if isinstance(part, CodeType):  # cloudpickle would drop its file's name, which errors need
                return marshal.loads, (marshal.dumps(part),)
            return super().reducer_override(part)

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


@dataclass(frozen=True, eq=False)
class UserCode:
    """User code is copied as bytes when the options are read, so ranks run the same whatever becomes of the file."""

    file: str
    name: str
    content: bytes = field(repr=False)  # the file's text, or a pickle of an object from the caller
    is_pickle: bool
    original: object = field(default=None, repr=False)  # that object, in the caller's process

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return UserCode, (self.file, self.name, self.content, self.is_pickle)

    @classmethod
    def from_file(cls, text: str) -> "UserCode":
        """Read the code that `text`, of the form FILE.py:NAME, names."""
        file, _, name = text.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise InputError("name a Python file and something in it, as FILE.py:NAME")
        path = Path(file).expanduser().absolute()
        if str(path) in _running:
            raise InputError(
                'reading this file starts the run again; put that under if __name__ == "__main__"'
            )
        try:
            with path.open("rb") as stream:
                source = stream.read(_LARGEST_FILE + 1)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if len(source) > _LARGEST_FILE:
            raise InputError(f"{path} is over 1 MiB; move its data to another file")
        return cls(str(path), name, source, is_pickle=False)

    @classmethod
    def from_object(cls, value: object) -> "UserCode":
        try:
            content = _pickled(value)
        except Exception as error:  # an object's own methods can raise anything
            raise InputError(
                f"it cannot be sent to the ranks ({error}); open files and connections only once it is called"
            ) from None
        name = getattr(_definition(value), "__name__", "")
        return cls(_place(value)[0], name, content, is_pickle=True, original=value)

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def digest(self) -> str:
        """Return a digest of the code, without its path or what it imports. Call this where the options were read."""
        content = ascii(_described(self.load())).encode() if self.is_pickle else self.content
        return hashlib.sha256(ascii(self.name).encode() + content).hexdigest()

    def load(self) -> object:
        with self.blamed(InputError):
            # Unpickling would tie the caller's classes to copies of their globals.
            if self.original is not None:
                return self.original
            if self.is_pickle:
                return pickle.loads(self.content)
            names = vars(_run_file(self.file, self.content))
        if self.name not in names:
            defined = [
                name for name, value in names.items() if callable(value) and _place(value)[0] == self.file
            ]
            raise InputError(
                f"{self.file} does not define {self.name}; it has {', '.join(defined) or 'nothing'}"
            )
        return names[self.name]

    def refusal(self, value: object, problem: str) -> InputError:
        """Return an error that points at the line where `value`, a part of this code, is defined."""
        file, line = _place(value)
        return InputError(f"{file}:{line}: {problem}" if line else f"{self.file}: {problem}")

    @contextmanager
    def blamed(self, kind: Callable[[str], Exception]) -> Iterator[None]:
        """Turn whatever the user's code raises into a `kind` of error, which names the last line that it reached."""
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self.file]
            cause = str(error)
            if isinstance(error, SyntaxError) and error.filename == self.file:
                lines.append(error.lineno)
                cause = error.msg
            where = f"{self.file}:{lines[-1]}" if lines and lines[-1] else self.file
            raise kind(f"{where}: {type(error).__name__}: {cause} (in your {self.name})") from None
