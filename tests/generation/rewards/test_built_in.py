"""The built-in rewards, on solutions and answers in the forms that data sets and models use."""

import time
from contextlib import closing

import pytest

from megatron_ext.data.records.tool_calls import UntypedText
from megatron_ext.generation.rewards import mathematics
from megatron_ext.generation.rewards.built_in import BUILT_INS
from tests.generation.rewards.rows import answered, call


def assert_judged(reward, right, wrong, **row):
    replies = [*right, *wrong]
    found = reward.score(answered(*replies, **row))
    assert list(zip(replies, found, strict=True)) == [(reply, float(reply in right)) for reply in replies]


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (
            "Paris",
            [" Paris\n", "<think>Rome?</think>Paris", "Hm. <answer>Paris</answer>"],
            ["paris", "Paris.", ""],
        ),
        ("Paris", ["Rome?</think>\n\nParis"], ["<think>Paris", "<think>Paris</think>Rome"]),
        (72.0, ["72"], ["7"]),
        (700, ["700"], ["7"]),
        (0, ["0"], [""]),
        (False, ["false"], ["0"]),
        (["USA", "America"], ["USA", "America"], ["U"]),
        ("SELECT 1;", ["```sql\nSELECT 1;\n```"], ["Try\n```sql\nSELECT 1;\n```"]),
    ],
)
def test_exact_match(solution, right, wrong):
    assert_judged(BUILT_INS["exact_match"](), right, wrong, solution=solution)


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (
            "48/2 = <<48/2=24>>24\n#### 72",
            [
                "48 + 24 = 72.",
                "72.00",
                "#### 72\nIt took 2 steps",
                r"\boxed{72} after 3 tries",
                "**72** clips",
            ],
            ["72 or 73", "720", "-72", "7.2", "none", "<think>72</think>no idea", r"\boxed{71}, not 72"],
        ),
        (
            72,
            ["#### 1. Setup\nSo 72", "from 70-72", r"\boxed{72^\circ}", r"\boxed{72 \text{ cm}^2}"],
            ["#### 7\n72"],
        ),
        (
            72,
            [r"\boxed{x = 72}", "No.72"],
            [r"\boxed{71, 72}", r"\boxed{72\pi}", r"\boxed{\sqrt{72}}", "9" * 5000],
        ),
        ("1,000", ["1000", "$1,000.", r"\boxed{\$1{,}000}", "1e3", r"1\,000"], ["1,0000", "100", "1.000"]),
        (3, ["1,2,3"], ["3,000"]),
        (-5, ["x = -5", "\N{MINUS SIGN}5", "-$5", "$-5$", r"\boxed{- 5}"], ["5", "3-5", "- 5 apples"]),
        (
            0.5,
            ["1/2", ".5", r"\boxed{\frac{1}{2}}", r"\dfrac12"],
            ["1/0", "5", r"-\frac{1}{2}", r"\boxed{1\frac12}"],
        ),
        (1 / 3, ["1/3"], ["0.33"]),
        (1e-7, ["0.0000001"], ["0"]),
        (10**15 + 1, [str(10**15 + 1)], [str(10**15)]),
    ],
)
def test_final_number(solution, right, wrong):
    assert_judged(BUILT_INS["final_number"](), right, wrong, solution=solution)


def test_json():
    right = ['{"a": [1, null]}', "[]", '```json\n{"a": 1}\n```', '<think>{</think> {"a": 1}']
    wrong = ["72", '"a"', "{'a': 1}", '{"a": NaN}', 'Sure: {"a": 1}', '{"a": 1} {"a": 1}', "[" * 5000, ""]
    assert_judged(BUILT_INS["json"](), right, wrong)


def test_an_answer_that_was_cut_short_is_wrong():
    for name in ("exact_match", "final_number", "json"):
        scores = [
            BUILT_INS[name]().score(answered("[72]", solution="[72]", finish=end))
            for end in ("stop", "length")
        ]
        assert scores == [[1.0], [0.0]]


def calling(*calls, content=""):
    return {"content": content, "tool_calls": list(calls)}


def test_tool_calls_are_compared_as_values():
    reward = BUILT_INS["tool_calls"]()
    add = call("add", a=1, b={"on": True, "ids": [1, 2]})
    look = call("look")
    as_text = {
        "type": "function",
        "function": {"name": "add", "arguments": '{"b":{"ids":[1,2],"on":true},"a":1.0}'},
    }
    untyped = call("add", a=UntypedText("1"), b=UntypedText('{"on": true, "ids": [1, 2]}'))
    right = [
        calling(look, add | {"id": "7"}),
        calling(as_text, look, content="Let me see"),
        calling(untyped, look),
    ]
    wrong = [
        calling(add),
        calling(add, add),
        calling(add, look, look),
        calling(add, call("look", a=None)),
        calling(call("add", a="1", b={"on": True, "ids": [1, 2]}), look),
        calling(call("add", a=1, b={"on": 1, "ids": [1, 2]}), look),
        calling(call("add", a=1, b={"on": True, "ids": [2, 1]}), look),
        calling(add, look, content="<tool_call>{broken"),
        "no call",
    ]
    assert_judged(reward, right, wrong, reference=calling(add, look), solution="")
    # A server would not take this text for a call.
    assert_judged(reward, [calling(look)], ['{"name": "look"}'], reference=calling(look), solution="")


@pytest.mark.parametrize(
    "solution",
    [
        {"name": "add", "arguments": {"a": 1}},
        [call("add", a=1)],
        '[{"name": "add", "arguments": {"a": 1}}]',
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
    ],
)
def test_tool_calls_in_a_solution_column(solution):
    text = '{"arguments": {"a": 1}, "name": "add"}'
    right = [calling(call("add", a=1)), text, f"```json\n{text}\n```", f"Well. <tool_call>{text}</tool_call>"]
    wrong = [calling(call("add", a=2)), calling(call("other")), "add", ""]
    for reference in (None, calling(call("other"))):
        assert_judged(BUILT_INS["tool_calls"](), right, wrong, solution=solution, reference=reference)


@pytest.mark.parametrize("row", [{"solution": []}, {"solution": "Hello", "reference": {"content": "Hello"}}])
def test_a_row_may_expect_no_call(row):
    assert_judged(BUILT_INS["tool_calls"](), ["Hi", "[1]"], [calling(call("look")), "<tool_call>{"], **row)


def test_long_answers_take_linear_time():
    pieces = (
        "\\boxed{",
        "#### ",
        "1,",
        "1,000",
        "9",
        " ",
        "<answer>",
        "\\frac{1",
        "<tool_call>",
        "<function=",
    )
    row = answered("", solution="[]")
    began = time.process_time()
    for name, expected in (
        ("exact_match", ["1"]),
        ("final_number", [7]),
        ("json", None),
        ("tool_calls", None),
    ):
        reward = BUILT_INS[name]()
        for piece in pieces:
            message = {"content": f"a{piece * 30_000}b"}
            reward.is_right(message, expected or reward.expected(row.row))
    assert time.process_time() - began < 2


MATHEMATICS = [
    (
        r"\frac{1}{2}",
        [r"So \boxed{0.5}.", "The answer is $2^{-1}$.", "1/2", r"\dfrac12"],
        [r"\boxed{\frac13}", ""],
    ),
    (r"Hence $\boxed{(x+1)^2}$ for 3 reasons.", [r"\boxed{x^2+2x+1}"], [r"\boxed{x^2+1}", "3"]),
    (r"2\sqrt{2}", [r"\boxed{\sqrt{8}}", r"\sqrt{8}"], ["2", r"<think>\boxed{\sqrt8}</think>I give up"]),
    ("3 + 4 = <<3+4=7>>7\n#### 1,000", ["It makes 1000 in all.", r"\boxed{10^3}", "Total: 1,000"], ["7"]),
    (
        72.0,
        [
            "#### 72",
            "72 clips",
            "48 + 24 = 72",
            "Answer: 72",
            r"\boxed{1} was only a first guess. It is \boxed{72}",
        ],
        ["71"],
    ),
    (r"\{1, 2\}", [r"\boxed{\{2, 1\}}"], [r"\boxed{\{1, 3\}}"]),
    ("[0, 1)", [r"\boxed{[0,1)}"], [r"\boxed{[0,1]}"]),
    (r"\text{no solution}", [r"\boxed{\text{no solution}}"], [r"\boxed{0}"]),
]


def text_given_to_sympy(text):
    import sympy

    try:
        sympy.sympify(text)
    except ValueError:
        return "refused"


def test_math(tmp_path, monkeypatch):
    with closing(BUILT_INS["math"]()) as reward:
        for solution, right, wrong in MATHEMATICS:
            assert_judged(reward, right, wrong, solution=solution)
        assert reward.score(answered("1", solution="It cannot be said in general")) == [None]

        code = f"open({str(tmp_path / 'ran')!r}, 'w')"
        assert_judged(reward, [], [code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}"], solution="1")
        assert reward._grader._started().call(text_given_to_sympy, code, seconds=60) == "refused"
        assert not (tmp_path / "ran").exists()

        monkeypatch.setattr(mathematics, "SECONDS", 2.0)
        assert_judged(reward, ["2"], [], solution="2")
        assert reward.score(answered(r"\boxed{9^{9^{9^{9}}}}", "2", solution="2")) == [0.0, 1.0]
