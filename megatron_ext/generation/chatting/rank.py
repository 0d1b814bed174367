"""Do each rank's work of `chat`: answer the questions that rank 0 gets from the terminal."""

import time
from itertools import count
from multiprocessing.connection import Connection

import torch.distributed as dist

from megatron_ext.generation.chatting.messages import POLL_SECONDS, Ending, Notice, Question
from megatron_ext.generation.sampler import Sampler
from megatron_ext.parallel import status
from megatron_ext.parallel.launch.rendezvous import torchrun_ranks
from megatron_ext.parallel.together import on_rank_zero
from megatron_ext.util import progress


def _is_told_to_end() -> bool:
    """Return whether a signal ends the chat. Our own launcher decides that, since ranks get each Ctrl-C too."""
    return status.current.stop_requested and torchrun_ranks() is not None


def _receive(terminal: Connection) -> Question | Notice:
    """Wait for a question or for the end of the chat. A user who thinks is no stall."""
    while not _is_told_to_end():
        progress.tick()
        if terminal.poll(POLL_SECONDS):
            message: Question | Notice = terminal.recv()
            if message is not Notice.STOP:  # which came after its answer had ended
                return message
    return Notice.STOP


def _next_message(terminal: Connection, store: dist.Store, turn: int) -> Question | Notice:
    """Give all ranks the terminal's next message. They wait outside any collective, which would keep a GPU busy."""
    status.enter("waiting for a question")
    key = f"chat/{turn}"
    message: Question | Notice = Notice.READY
    if dist.get_rank() == 0:
        message = _receive(terminal)
        store.set(key, "asked")
    while not store.check([key]):
        time.sleep(POLL_SECONDS / 4)
    return on_rank_zero(lambda: message)


def _answer(sampler: Sampler, question: Question, turn: int, terminal: Connection) -> Ending:
    def send(_index: int, _answer: int, token_id: int) -> None:
        terminal.send(token_id)
        if terminal.poll():  # nothing but a request to stop comes during an answer; `_receive` reads it
            status.current.stop_requested = True

    try:
        drawn = list(sampler.sample(question.prompts, [0], [turn], send if dist.get_rank() == 0 else None))
    except status.AgreedRefusal as refusal:
        return Ending(None, str(refusal))
    if not drawn:
        return Ending(None)
    _, (answer,) = drawn[0]
    return Ending(answer.finish)


def answer_questions(sampler: Sampler, terminal: Connection, store: dist.Store) -> None:
    """Answer until the chat ends. All ranks call this, and only rank 0 uses `terminal`."""
    if dist.get_rank() == 0:
        terminal.send(Notice.READY)
    for turn in count():
        message = _next_message(terminal, store, turn)
        if message is Notice.LEAVE:
            return
        if not isinstance(message, Question):
            raise status.AgreedInterruption("stopped by a signal")
        if not _is_told_to_end():
            status.current.stop_requested = False
        ending = _answer(sampler, message, turn, terminal)
        if dist.get_rank() == 0:
            terminal.send(ending)
