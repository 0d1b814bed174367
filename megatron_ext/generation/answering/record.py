"""Store what a file of answers is made from, so that `--resume` continues only the same work."""

from dataclasses import dataclass
from pathlib import Path

from megatron_ext.generation.rewards.plan import RewardPlan
from megatron_ext.job.job import Job
from megatron_ext.options.base import flag
from megatron_ext.options.commands.generate import GenerateOptions
from megatron_ext.util.digests import digest, is_intact, sealed
from megatron_ext.util.errors import InputError, check_format
from megatron_ext.util.files import JsonObject, read_json, write_json

FORMAT = 1
START_AGAIN = "start again with --overwrite or another --output"
_DRAWING_OPTIONS = ("answers", "max_new_tokens", "temperature", "top_p", "top_k", "seed")
_DIGESTS = {
    "weights": "other weights (--model, --adapter, --quantize or --rope-scaling)",
    "prompts": "other prompts (--data, or the options that read it, such as --system or --chat-template)",
    "stop_ids": "other end tokens",
    "rewards": "other rewards (--reward or --reward-weights)",
}


def _difference(key: str, earlier: object, now: object) -> str:
    if key in _DIGESTS:
        return _DIGESTS[key]
    shown = ["none" if value is None else value for value in (earlier, now)]
    return f"{key} {shown[0]}, not {shown[1]}"


@dataclass(frozen=True)
class Record:
    """A record holds the settings of one `generate`, and its summary once it has finished."""

    drawing: JsonObject  # all that decides the answers
    keeping: JsonObject  # all that decides their rewards, and which of them are written
    summary: JsonObject | None = None
    output_bytes: int | None = None  # the size of the finished file

    @classmethod
    def of(cls, options: GenerateOptions, job: Job, rewards: RewardPlan | None) -> "Record":
        judged_by = digest([rewards.digest, rewards.names]) if rewards else None
        drawing = {
            "weights": job.policy.digest,
            "prompts": job.data.train.fingerprint,
            "stop_ids": sorted(job.stop_ids),
            "--dtype": job.dtype,
            **{flag(name): getattr(options, name) for name in _DRAWING_OPTIONS},
        }
        return cls(
            drawing, {"rewards": judged_by, "--keep": options.keep, "--min-reward": options.min_reward}
        )

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            stored = read_json(path)
        except InputError as error:
            raise InputError(error.problem, START_AGAIN) from None
        check_format(path, stored.get("format"), FORMAT, START_AGAIN)
        if not is_intact(stored, must_be_sealed=True):
            raise InputError(f"{path} is damaged", START_AGAIN)
        return cls(stored["drawing"], stored["keeping"], stored["summary"], stored["output_bytes"])

    def write(self, path: Path) -> None:
        stored = {
            "format": FORMAT,
            "drawing": self.drawing,
            "keeping": self.keeping,
            "summary": self.summary,
            "output_bytes": self.output_bytes,
        }
        write_json(path, sealed(stored))

    @property
    def has_rewards(self) -> bool:
        return self.keeping["rewards"] is not None

    @property
    def keeps_all(self) -> bool:
        return bool(self.keeping["--keep"] == "all")

    def check_continues(self, earlier: "Record", output: Path) -> None:
        """Refuse settings that would give other answers. Until a file is finished, its rewards may still change."""
        fixed = earlier.drawing | (earlier.keeping if earlier.summary else {})
        now = self.drawing | self.keeping
        differences = [_difference(key, value, now[key]) for key, value in fixed.items() if value != now[key]]
        if differences:
            state = "finished" if earlier.summary else "begun"
            raise InputError(
                f"{output} was {state} with {' and with '.join(differences)}",
                f"give the same as before, or {START_AGAIN}",
            )
