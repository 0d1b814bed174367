"""Check and call the user's reward functions in a worker's process, and name the row on which one fails."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from megatron_ext.data.prompts.rows import Answered
from megatron_ext.generation.rewards import calling
from megatron_ext.generation.rewards.calling import Returned, Signature
from megatron_ext.generation.rewards.completions import KEYWORDS
from megatron_ext.generation.rewards.worker import CallFailed, NoReply, Worker
from megatron_ext.parallel import status
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.user_code import UserCode

KeywordsOf = Callable[[Sequence[Answered]], JsonObject]


def _told(failure: CallFailed, code: UserCode, limit: str) -> str:
    """Say how a call failed, with the line of the user's file that it had reached. `limit` is the flag of its time."""
    if not isinstance(failure, NoReply):
        return str(failure)
    lines = [line for file, line in failure.frames if file == code.file]
    where = f", at {code.file}:{lines[0]}" if lines else ""
    advice = f"; if it only needs longer, raise {limit}" if failure.timed_out else ""
    return f"it {failure}{where}{advice}"


def check_signature(code: UserCode, signature: Signature, columns: Collection[str]) -> None:
    """Refuse a function that needs a keyword that no call has, or whose partial sets one that every call has."""
    for name in signature.required:
        if name not in KEYWORDS and name not in columns:
            raise InputError(
                f"--reward {code} needs `{name}`, and no row of the data has such a column; a reward is given "
                f"{', '.join([*KEYWORDS, *columns])}"
            )
    for name in signature.bound:
        if name in KEYWORDS or name in columns:
            raise InputError(
                f"--reward {code}: the run sets `{name}`, so the partial's would be ignored; remove it"
            )


@dataclass
class Functions:
    """`Functions` holds the user's functions by their rewards' names. Its worker starts when it is first needed."""

    codes: Mapping[str, UserCode]
    seconds: float  # for a call
    loading_seconds: float  # for running a file, which may import much
    _worker: Worker | None = None
    _signatures: dict[str, Signature] = field(default_factory=dict)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def load(self) -> dict[str, Signature]:
        """Load the functions, unless a living worker has them, and return how each is called."""
        if self._worker and self._worker.is_open:
            return self._signatures
        self._worker = Worker()
        for name, code in self.codes.items():
            try:
                self._signatures[name] = self._worker.call(
                    calling.load, name, code, seconds=self.loading_seconds
                )
            except CallFailed as failure:
                self._worker.close()
                raise InputError(
                    f"--reward {code} cannot be loaded: {_told(failure, code, '--timeout')}"
                ) from None
        return self._signatures

    def _call(self, names: list[str], keywords: JsonObject) -> list[Returned]:
        self.load()
        assert self._worker
        return self._worker.call(calling.call, names, keywords, seconds=self.seconds)

    def _blame(
        self, names: list[str], batch: Sequence[Answered], keywords_of: KeywordsOf, failure: CallFailed
    ) -> RunError:
        """Return the error for a failed batch. Calling again on one row at a time finds the row, if one is at fault.

        That waits for a hanging function only once more, where halving the batch would wait at every level.
        """

        def on_row(name: str, answered: Answered, cause: CallFailed) -> RunError:
            told = _told(cause, self.codes[name], "--reward-timeout")
            return RunError(f"the reward {name} failed on {answered.row.place}: {told}")

        if len(names) == len(batch) == 1:
            return on_row(names[0], batch[0], failure)
        rows = f"the {len(batch)} row(s) from {batch[0].row.place} to {batch[-1].row.place}"
        told = _told(failure, self.codes[names[0]], "--reward-timeout")
        for answered in batch:
            for name in names:
                if status.current.stop_requested:
                    return RunError(f"the reward {' or '.join(names)} failed on one of {rows}: {told}")
                try:
                    self._call([name], keywords_of([answered]))
                except CallFailed as cause:
                    return on_row(name, answered, cause)
        return RunError(
            f"the reward {' or '.join(names)} failed on {rows}, and on none of them alone: {told}"
        )

    def score(self, batch: Sequence[Answered], keywords_of: KeywordsOf) -> dict[str, Returned]:
        """Call each function on a batch. As in TRL, the async ones come last, and run at the same time."""
        signatures = self.load()
        calls = [[name] for name in self.codes if not signatures[name].is_async]
        calls.append([name for name in self.codes if signatures[name].is_async])
        keywords = keywords_of(batch)
        results: dict[str, Returned] = {}
        for names in filter(None, calls):
            try:
                results.update(zip(names, self._call(names, keywords), strict=True))
            except CallFailed as failure:
                raise self._blame(names, batch, keywords_of, failure) from None
        answers = [(answered.row, number) for answered in batch for number in range(len(answered.answers))]
        for name, returned in results.items():
            if returned.nonsense:
                place, value = returned.nonsense
                row, number = answers[place]
                raise RunError(
                    f"the reward {name} failed on {row.place}: it returned {value} for answer {number + 1}; "
                    "return a finite number, or None to leave this reward out"
                )
        return results
