"""Runs the README's `megatron-ext` commands as written, in the working folder, where a hub name is a tiny model.

`install.sh` calls this in a checkout, after the README's `pip install .`.
"""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

sys.path.append("tests")  # last, as its folders have the names of installed packages
tiny = import_module("tiny")

text = Path("README.md").read_text()
for name in set(re.findall(r"\bQwen/[\w.-]+\w", text)):
    tiny.write_model(Path(name))
tiny.write_data(Path("pairs.jsonl"), "dpo")
commands = re.findall(r"^megatron-ext .*", text, re.M)
for command in commands:
    print(command, flush=True)
    if subprocess.run(command, shell=True, stdout=subprocess.DEVNULL).returncode:
        sys.exit(f"the README's command failed: {command}")
assert len(commands) >= 5 and Path("runs/dpo/model/model.safetensors").exists()
