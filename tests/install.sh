#!/usr/bin/env bash
# Installs a wheel and then the git repository into a new environment outside the checkout, and runs the
# offline demo from each. Takes the Python that builds the wheel.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m build --outdir "$work/dist" "$root" >"$work/build.log" 2>&1 || { cat "$work/build.log" && exit 1; }
"$1" -m venv "$work/venv"
cd "$work"
for source in dist/*.whl "git+file://$root"; do
    venv/bin/pip uninstall --quiet --yes megatron-ext 2>/dev/null
    venv/bin/pip install --quiet --constraint "$root/constraints.txt" "$source"
    HF_HUB_OFFLINE=1 MEGATRON_EXT_CACHE="$work/cache" venv/bin/megatron-ext demo --offline | tee answers
    grep -q "After DPO: Keeper's log: A cloud that touches the ground." answers
    echo "installed and ran: $source"
done
