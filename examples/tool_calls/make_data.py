"""Write the tutorial's data files beside this script. The tools and the phrasings are model-written.

Each row is a request and the one call that serves it. No request is in two files, but all draw on the same phrasings.
"""

import json
from itertools import islice
from pathlib import Path
from random import Random

SIZES = {"train": 128, "validation": 50, "practice": 100, "test": 100}
PARAMETERS = {
    "set_alarm": {"time": "string"},  # HH:MM, on a 24-hour clock
    "start_timer": {"minutes": "integer"},
    "set_light": {"room": "string", "percent": "integer"},
}
TOOLS = [
    {"name": name, "parameters": {"properties": {key: {"type": kind} for key, kind in parameters.items()}}}
    for name, parameters in PARAMETERS.items()
]

HOURS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
ALARMS = ["Wake me at {}.", "Set an alarm for {}.", "I need an alarm at {}.", "Ring at {}, please."]
TIMERS = [
    "Start a timer for {}.",
    "Count down {}.",
    "Tell me in {} that the {dish} is done.",
    "Give the {dish} {}.",
]
DISHES = ["rice", "soup", "bread", "stew", "pie", "roast"]
DURATIONS = {
    "a quarter of an hour": 15,
    "half an hour": 30,
    "three quarters of an hour": 45,
    "an hour": 60,
    "an hour and a half": 90,
    "two hours": 120,
    "three hours": 180,
    "five minutes": 5,
    "twelve minutes": 12,
    "twenty minutes": 20,
    "forty minutes": 40,
}
ROOMS = ["kitchen", "bedroom", "hall", "garage", "office", "attic", "bathroom", "cellar", "porch", "study"]
LIGHTS = {
    "Turn off the {} light.": 0,
    "I want the {} dark.": 0,
    "Lights out in the {}.": 0,
    "Dim the {} to a quarter.": 25,
    "Put the {} light at half.": 50,
    "Three quarters brightness in the {}.": 75,
    "Turn the {} light all the way up.": 100,
    "Full brightness in the {}, please.": 100,
}


def alarm(random: Random) -> tuple[str, str, dict]:
    hour = random.randint(1, 11)
    word = HOURS[hour - 1]
    minute = random.randrange(5, 60, 5)
    spoken = {f"{hour}:{minute:02}": minute, word: 0, f"half past {word}": 30, f"quarter past {word}": 15}
    phrase, minute = random.choice(list(spoken.items()))
    if random.random() < 0.5:
        phrase += random.choice([" am", " in the morning"])
    else:
        phrase += random.choice([" pm", " in the afternoon" if hour < 6 else " in the evening"])
        hour += 12
    return random.choice(ALARMS).format(phrase), "set_alarm", {"time": f"{hour:02}:{minute:02}"}


def timer(random: Random) -> tuple[str, str, dict]:
    phrase, minutes = random.choice(list(DURATIONS.items()))
    request = random.choice(TIMERS).format(phrase, dish=random.choice(DISHES))
    return request, "start_timer", {"minutes": minutes}


def light(random: Random) -> tuple[str, str, dict]:
    room = random.choice(ROOMS)
    phrase, percent = random.choice(list(LIGHTS.items()))
    return phrase.format(room), "set_light", {"room": room, "percent": percent}


def calling(name: str, arguments: dict) -> dict:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def rows(count: int) -> list[dict]:
    """Return rows whose requests all differ. `rejected` is a call of the right tool with other arguments."""
    random = Random(0)
    found = {}
    while len(found) < count:
        draw = random.choice([alarm, alarm, timer, light])
        request, name, arguments = draw(random)
        wrong = arguments
        while wrong == arguments:
            wrong = draw(random)[2]
        turns = [{"role": "user", "content": request}, calling(name, arguments)]
        found[request] = {"messages": turns, "rejected": calling(name, wrong), "tools": TOOLS}
    return random.sample(list(found.values()), count)


if __name__ == "__main__":
    unused = iter(rows(sum(SIZES.values())))
    for name, size in SIZES.items():
        with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
            for row in islice(unused, size):
                if name != "validation":  # only that file is read as pairs too
                    del row["rejected"]
                print(json.dumps(row), file=file)
