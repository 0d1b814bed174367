"""Choose the answers that `--keep best` and `--keep pairs` write, and count what a finished run made."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ext.data.records.parts import is_blank
from megatron_ext.data.report import count_of
from megatron_ext.util.files import JsonObject

# Why a prompt gives no row: the key in the summary, and the words in the message.
LEFT_OUT = {
    "no_finished_answer": "whose answers are all cut short, empty or unrewarded",
    "no_right_answer": "with no right answer",
    "below_min_reward": "below --min-reward",
    "no_preference": "with no answer worse than the best",
    "untrainable": "with answers that `train` would refuse",
}
_WRITTEN = {"all": "row", "best": "SFT row", "pairs": "pair"}


class Choice(NamedTuple):
    """A `Choice` holds the places of a prompt's best and worst answers, or says why it gives no row."""

    best: int = 0
    worst: int | None = None
    left_out: str | None = None  # a key of `LEFT_OUT`


def choose(
    answers: list[JsonObject], min_reward: float | None, *, is_pair: bool, zero_is_wrong: bool = False
) -> Choice:
    """Choose among one line's answers. An answer that is empty or was cut short may be the worst, but not the best.

    The first answer wins a tie. Of equally bad ones, a finished answer comes first. If `zero_is_wrong`, an answer
    to which every reward gave 0 is not worth training on.
    """
    totals = [answer["reward"] for answer in answers]
    rewards = {place: total for place, total in enumerate(totals) if total is not None}
    finished = [place for place in rewards if answers[place]["finish"] == "stop"]
    candidates = [place for place in finished if not is_blank(answers[place]["message"])]
    if not candidates:
        return Choice(left_out="no_finished_answer")
    best = max(candidates, key=rewards.__getitem__)
    if min_reward is not None and rewards[best] < min_reward:
        return Choice(left_out="below_min_reward")
    if zero_is_wrong and not any(answers[best]["rewards"].values()):
        return Choice(left_out="no_right_answer")
    if not is_pair:
        return Choice(best)
    others = (place for place in rewards if answers[place]["message"] != answers[best]["message"])
    worse = [place for place in others if rewards[place] < rewards[best]]
    if not worse:
        return Choice(left_out="no_preference")
    return Choice(best, min(worse, key=lambda place: (rewards[place], place not in finished)))


@dataclass
class Tally:
    """A tally counts the answers of a run's lines, and sums their rewards."""

    counts: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    reward_sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    reward_counts: Counter[str] = field(default_factory=Counter)  # of the answers that got a number

    def add(self, line: JsonObject) -> None:
        self.counts["prompts"] += 1
        for answer in line["answers"]:
            self.counts.update(answers=1, tokens=len(answer["token_ids"]), cut=answer["finish"] == "length")
            if "rewards" in answer:
                each = {f"reward_{name}": value for name, value in answer["rewards"].items()}
                self._add_rewards({"reward": answer["reward"]} | each)

    def _add_rewards(self, rewards: dict[str, float | None]) -> None:
        for name, value in rewards.items():
            self.reward_sums[name] += value or 0.0
            self.reward_counts[name] += value is not None

    def summary(self, keep: str, tokens_per_second: float | None) -> JsonObject:
        counts = self.counts
        means = {
            name: total / self.reward_counts[name] if self.reward_counts[name] else None
            for name, total in self.reward_sums.items()
        }
        return {
            "prompts": counts["prompts"],
            "answers": counts["answers"],
            "tokens": counts["tokens"],
            "tokens_per_second": tokens_per_second,
            "cut_short": counts["cut"] / counts["answers"],
            **means,
            "keep": keep,
            "written": counts["prompts"] - self.left_out.total(),
            "left_out": dict(self.left_out),
        }


def _mean(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def describe(summary: JsonObject) -> list[str]:
    """Return a summary as the lines that the command prints."""
    speed = summary["tokens_per_second"]
    rate = f" at {speed:,.1f} tokens/s" if speed else ""
    cut = round(summary["cut_short"] * summary["answers"])
    lines = [
        f"{count_of(summary['answers'], 'answer')} to {count_of(summary['prompts'], 'prompt')}: "
        f"{count_of(summary['tokens'], 'token')}{rate}; {cut:,} ({summary['cut_short']:.1%}) cut short"
    ]
    names = [key for key in summary if key.startswith("reward_")]
    if names:
        each = ", ".join(f"{key.removeprefix('reward_')} {_mean(summary[key])}" for key in names)
        lines.append(f"Mean reward {_mean(summary['reward'])} ({each})")
    wrote = f"Wrote {count_of(summary['written'], _WRITTEN[summary['keep']])} to {summary['output']}"
    reasons = [f"{count_of(count, 'prompt')} {LEFT_OUT[key]}" for key, count in summary["left_out"].items()]
    return [*lines, f"{wrote}; left out {', '.join(reasons)}" if reasons else wrote]
