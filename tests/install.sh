#!/usr/bin/env bash
# Installs a wheel and then a git repository into a new environment outside the checkout, and runs the
# offline demo from each. Takes the Python to use.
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

install=(venv/bin/pip install --quiet --no-compile --constraint source/constraints.txt)
"${install[@]}" build
venv/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log && exit 1; }
for source in dist/*.whl "git+file://$work/source"; do
    venv/bin/pip uninstall --quiet --yes megatron-ext 2>/dev/null
    "${install[@]}" "$source"
    HF_HUB_OFFLINE=1 MEGATRON_EXT_CACHE="$work/cache" venv/bin/megatron-ext demo --offline | tee answers
    grep -q "After DPO: Keeper's log: A cloud that touches the ground." answers
    echo "installed and ran: $source"
done
