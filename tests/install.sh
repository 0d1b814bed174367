#!/usr/bin/env bash
# Installs the package into a new environment, as users do. Takes the Python to use.
# First the README's way: `pip install .` and its commands, inside a checkout. Then a wheel built from the source
# distribution, outside it, with the offline demo.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m venv "$work/venv"
cd "$work"
# A repository of the working tree, so that neither build touches the checkout or sees its ignored files.
git init --quiet source
git -C source --work-tree "$root" add --all
git -C source -c user.name=test -c user.email= -c commit.gpgsign=false commit --quiet --message test
git -C source checkout --quiet .

export PATH="$work/venv/bin:$PATH" HF_HUB_OFFLINE=1 MEGATRON_EXT_CACHE="$work/cache"
export PIP_CONSTRAINT="$root/constraints.txt" PIP_QUIET=1
(cd source && pip install --no-compile . && python -P tests/readme.py)
echo "installed and ran: the README's commands, in a checkout"

pip install build
git -C source clean --quiet -dxf
python -m build --outdir dist source >build.log 2>&1 || { cat build.log && exit 1; }
pip install --force-reinstall --no-deps dist/*.whl
megatron-ext demo --offline | tee answers
grep -q "After DPO: Keeper's log: A cloud that touches the ground." answers
echo "installed and ran: the demo, from a wheel"
