#!/usr/bin/env bash
# Writes gpu-bundle/: the wheels that run.sh needs on a machine with no network, and ours for its C++ extensions.
# Takes a Python of the version that that machine has.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
most_bytes=66000000 # just under 64 MiB, with the repository, which travels too
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/source" "$work/gpu-bundle"
cp -r csrc megatron_ext LICENSE MANIFEST.in README.md pyproject.toml setup.py "$work/source"
find "$work/source" -name '*.so' -delete
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work/gpu-bundle" "$work/source"
"$python" -m pip download --quiet --no-deps --only-binary :all: --dest "$work/gpu-bundle" \
    --constraint constraints.txt --requirement tests/gpu/wheels.txt

bytes=$({ cat "$work"/gpu-bundle/* && git ls-files -z | xargs -0 cat; } | wc -c)
if ((bytes >= most_bytes)); then
    echo "error: the bundle and the repository take $bytes bytes, and must stay under $most_bytes" >&2
    exit 1
fi
rm -rf gpu-bundle
mv "$work/gpu-bundle" .
echo "gpu-bundle/ is ready: $((bytes / 1000000)) MB with the repository"
