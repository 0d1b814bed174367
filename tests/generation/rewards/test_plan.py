"""What the launcher refuses of --reward, and the digest by which a resume knows the rewards."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest

from megatron_ext.generation.rewards.plan import open_rewards
from megatron_ext.options.rewards import RewardOptions
from megatron_ext.util.errors import InputError
from tests.generation.rewards.rows import Rows, answered

JOB = SimpleNamespace(options=SimpleNamespace(timeout=120))


def opened(*rewards, rows=None, **options):
    rows = rows or [answered("a", solution="1"), answered("a", number=2, answer="2")]
    return open_rewards(RewardOptions.parse({"reward": list(rewards), **options}), JOB, Rows(rows), 16)


scaled = partial(
    lambda completions, scale, **kwargs: [scale] * len(completions)
)  # a lambda travels without this file


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("absent.py:f", "cannot read .*absent.py"),
        ("mine.py", "as FILE.py:NAME"),
        ("mine.py:other", "does not define other; it has f, g"),
        ("mine.py:f", "needs `level`, and no row .* solution, answer$"),
        ("mine.py:g", "mine.py:2: a reward is called by keyword, which completions forbids"),
        ("mine.py:value", "value is not a function"),
        ("broken.py:f", "broken.py:1: ModuleNotFoundError"),
        (partial(scaled, scale=1, answer=2), "the run sets `answer`"),
        ("exact-match", "did you mean exact_match"),
        ("exact_match", "data.jsonl:2: --reward exact_match .* no solution .*'answer'"),
        ("tool_calls", "data.jsonl:1: .* its solution '1' is no tool call"),
        (3, "give one of exact_match"),
    ],
)
def test_refusals(reward, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def f(level, answer, **_): ...\ndef g(completions, /): ...\nvalue = 1")
    (tmp_path / "broken.py").write_text("import absent_library")
    with pytest.raises(InputError, match=message):
        opened(reward)


def test_further_refusals(monkeypatch):
    with pytest.raises(InputError, match="its solution 'Paris' states no plain number"):
        opened("final_number", rows=[answered("a", solution="Paris")])
    with pytest.raises(InputError, match=r"has 1 weight\(s\) for 2 reward"):
        opened("json", "math", reward_weights=2)
    with pytest.raises(InputError, match="--reward-timeout has no effect"):
        opened("json", reward_timeout=2)
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match="pip install math-verify"):
        opened("math")


def test_the_digest_follows_code_and_weights_but_not_paths(tmp_path):
    def of_file(name, value, **options):
        (tmp_path / name).write_text(f"def f(completions): return [{value}]")
        return opened(f"{tmp_path / name}:f", **options).digest

    assert of_file("a.py", 1) == of_file("b.py", 1, reward_weights=1)
    assert of_file("a.py", 2) != of_file("a.py", 1) != of_file("a.py", 1, reward_weights=2)
    one, again, two = (opened(partial(scaled, scale=scale)).digest for scale in (1, 1, 2))
    assert one == again != two
