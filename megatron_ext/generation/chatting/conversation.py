"""Keep a chat's history, obey its commands, and show each answer as the ranks write it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.listed import PromptMaker
from megatron_ext.data.prompts.rows import Prompts
from megatron_ext.data.records.reasoning import THINK
from megatron_ext.generation.chatting.messages import POLL_SECONDS, Ending, Notice, Question
from megatron_ext.generation.chatting.terminal import Terminal
from megatron_ext.util import progress, signals
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.terminal import print_error

_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)
_MEDIA = ("image", "audio", "video")


@dataclass
class Conversation:
    """A conversation is the side of a chat that has the terminal. It sends rank 0 a prompt for each message."""

    terminal: Terminal
    ranks: Connection
    maker: PromptMaker
    parser: AnswerParser
    media_kinds: Collection[str]  # that the model reads
    context: int
    max_new_tokens: int
    check_ranks: Callable[[], None]  # it raises if they have failed
    turns: list[JsonObject] = field(default_factory=list)
    attached: list[JsonObject] = field(default_factory=list)  # media parts for the next message

    def _help(self) -> str:
        attaching = [f"/{kind} FILE" for kind in _MEDIA if kind in self.media_kinds]
        media = f"{', '.join(attaching)}: attach it to the next message. " if attaching else ""
        return (
            f"/clear: forget the conversation. {media}End a line with \\ to go on in the next.\n"
            "Ctrl-C ends an answer, and Ctrl-D or /exit the chat."
        )

    def _with_message(self, text: str, media: list[JsonObject]) -> list[JsonObject]:
        content = [*media, {"type": "text", "text": text}] if media else text
        return [*self.turns, {"role": "user", "content": content}]

    def _attach(self, kind: str, name: str) -> None:
        if kind not in self.media_kinds:
            raise InputError(f"this model reads no {kind}")
        if not name:
            raise InputError(f"/{kind} needs a file", f"write /{kind} FILE")
        part = {"type": kind, "path": str(Path(name.strip("'\"")).expanduser().absolute())}
        probe = {"role": "user", "content": [part, {"type": "text", "text": "?"}]}
        self.maker.prompts([[probe]], name=f"/{kind}")  # a file that cannot be read is refused now
        self.attached.append(part)

    def _obey(self, command: str, argument: str) -> None:
        if command in _MEDIA:
            self._attach(command, argument)
        elif command == "clear" and not argument:
            self.turns.clear()
            self.attached.clear()
            progress.say("The conversation is cleared")
        elif command == "help":
            progress.say(self._help())
        else:
            raise InputError(
                f"/{command} {argument}".strip() + " is no command", "see /help, or start with //"
            )

    def _prompts(self, turns: list[JsonObject]) -> Prompts:
        """Return the conversation as a prompt. A refusal says whether the last message or the history is at fault."""
        try:
            return self.maker.prompts([turns], name="conversation")
        except InputError as error:
            self.maker.prompts([turns[-1:]], name="message")
            raise InputError(error.problem, "use /clear to start a new conversation") from None

    def _receive(self) -> object:
        """Return rank 0's next message, or None if none comes at once."""
        if self.ranks.poll(POLL_SECONDS):
            return self.ranks.recv()
        self.check_ranks()
        return None

    def _stream(self, prompts: Prompts) -> tuple[list[int], Ending]:
        """Have a prompt answered, and return the tokens that were shown. Ctrl-C ends the answer."""
        stream = self.parser.stream()
        shown: list[int] = []
        is_stopping = False
        with signals.noting_ctrl_c() as pressed:
            self.ranks.send(Question(prompts))
            if self.parser.opens_reasoning(prompts[0].ids.tolist()):
                self.terminal.write(f"{THINK}\n")
            while not isinstance(message := self._receive(), Ending):
                if pressed.is_set() and not is_stopping:
                    is_stopping = True
                    self.ranks.send(Notice.STOP)
                if isinstance(message, int) and not is_stopping:
                    shown.append(message)
                    self.terminal.write(stream.add(message))
        if not message.refusal:
            self.terminal.write(stream.finish() + "\n")
        if pressed.is_set() and not self.terminal.is_interactive:
            raise KeyboardInterrupt
        return shown, Ending(None) if is_stopping else message

    def _ask(self, text: str) -> None:
        turns = self._with_message(text, self.attached)
        prompts = self._prompts(turns)
        token_ids, ending = self._stream(prompts)
        if ending.refusal:
            raise InputError(ending.refusal)
        if ending.finish is None:
            progress.say("[interrupted]")
        elif ending.finish == "length" and len(token_ids) < self.max_new_tokens:
            progress.say(
                f"[cut short at the end of the model's context, {self.context:,} tokens; /clear makes room]"
            )
        elif ending.finish == "length":
            progress.say(f"[cut short at --max-new-tokens {self.max_new_tokens:,}]")
        self.attached = []
        if token_ids:
            answer = self.parser.message(prompts[0].ids.tolist(), token_ids, prompts.row(0))
            self.turns = [*turns, answer]

    def _take_turn(self) -> bool:
        """Read one message or command and act on it. Return False when the chat is over."""
        text = self.terminal.read()
        if text is None or text.strip() == "/exit":
            return False
        self.check_ranks()
        if command := _COMMAND.fullmatch(text.strip()):
            self._obey(command[1], command[2] or "")
        elif text.strip():
            self._ask(text.removeprefix("/") if text.startswith("//") else text)
        return True

    def hold(self) -> None:
        """Chat until the input ends. A person may correct a refused message, but a pipe cannot, so that is an error."""
        try:
            while self._receive() is not Notice.READY:
                pass
            if self.terminal.is_interactive:
                progress.say(self._help())
            goes_on = True
            while goes_on:
                try:
                    goes_on = self._take_turn()
                except (InputError, KeyboardInterrupt) as error:
                    self.check_ranks()
                    if not self.terminal.is_interactive:
                        raise
                    print_error(
                        f"error: {error}" if isinstance(error, InputError) else "\n(Ctrl-D ends the chat)"
                    )
        finally:
            self.ranks.send(Notice.LEAVE)
