#!/usr/bin/env bash
# Runs the GPU tests and benchmarks, with no network: run.sh PYTHON [PART...]
# With REHEARSE=1 it needs no GPU: tests take the pretend one, and benchmarks tiny models on the CPU.
# LIMIT is the most seconds for all parts together. Those that it leaves no time for are listed as not run.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
shift

# The most valuable come first.
all_parts=(
    kernels runs lora-7b sample-7b dpo-0.5b parity generation dpo-7b expert-layer dpo-hybrid layouts sft-1.5b
    families nccl nvidia
)
part_seconds=450
least_seconds=60 # that are worth starting a part for
size=()
workers=4 # each test spends most of its time starting ranks
if [[ ${REHEARSE:-0} == 1 ]]; then
    export CUDA_VISIBLE_DEVICES=
    size=(--tiny)
    workers=2
fi
export PYTHONUNBUFFERED=1 MEGATRON_EXT_SHARE_GPUS=gloo

# The bundle's packages go beside the machine's own, and its compiled extensions into the sources.
unpack() {
    local site=$PWD/build/gpu-site
    if [[ ! $site/.unpacked -nt gpu-bundle ]]; then
        rm -rf "$site"
        "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" gpu-bundle/*.whl
        mv "$site/megatron_ext" "$site/.built"
        touch "$site/.unpacked"
    fi
    (cd "$site/.built" && find . -name '*.so' -exec cp --parents --target-directory "$OLDPWD/megatron_ext" {} +)
    export HF_HUB_OFFLINE=1 PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
}

tests() {
    "$python" -m pytest --quiet --numprocesses "$workers" --dist worksteal --tb short -rfEs "$@"
}

run_part() {
    case $1 in
        kernels)
            "$python" -m megatron_ext check --benchmark || failed=1
            # All of the folder, so that a new kernel's tests come by themselves, but for what needs no GPU.
            tests tests/cuda --ignore=tests/cuda/test_{parity,runs,check,counts,delta_net,expert_traffic,tree_attention,start,graphs}.py \
                -k "not compile and not own_kernels" && [[ -z ${failed:-} ]]
            ;;
        runs) tests tests/cuda/test_runs.py -k "smollm2 or random_qwen" -rfEsP --show-capture stdout ;;
        parity) tests tests/cuda/test_parity.py ;;
        generation) tests tests/cuda/test_graphs.py tests/generation/test_parity.py ;;
        layouts)
            tests tests/verification tests/scores/test_scoring_layouts.py tests/models/test_selective_recompute.py \
                -k "releases or has_parity or keep_their_bits"
            ;;
        nvidia) tests tests/nvidia ;;
        families) tests tests/families/test_cuda.py tests/training/test_resume.py tests/optim/test_offload.py -m parity ;;
        nccl)
            export MEGATRON_EXT_SHARE_GPUS=nccl
            tests tests/cuda/test_parity.py -m "not slow" && tests tests/cuda/test_graphs.py -k have_parity
            ;;
        expert-layer) "$python" benchmarks/expert_layer.py "${size[@]}" ;;
        sample-7b) "$python" benchmarks/gpu_sampling.py "${size[@]}" ;;
        *) "$python" benchmarks/gpu.py "$1" "${size[@]}" ;;
    esac
}

if [[ ${1:-} == --one ]]; then # this script again, under `timeout`
    run_part "$2"
    exit
fi

parts=("$@")
((${#parts[@]})) || parts=("${all_parts[@]}")
for part in "${parts[@]}"; do
    if [[ " ${all_parts[*]} " != *" $part "* ]]; then
        echo "error: there is no part '$part'; use any of: ${all_parts[*]}" >&2
        exit 2
    fi
done
if [[ -d gpu-bundle ]]; then unpack; fi
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
if [[ ${REHEARSE:-0} != 1 ]] && ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    echo "error: torch finds no GPU; set REHEARSE=1 to run without one" >&2
    exit 2
fi

summary=()
status=0
for part in "${parts[@]}"; do
    seconds=$((${LIMIT:-86400} - SECONDS))
    ((seconds < part_seconds)) || seconds=$part_seconds
    if ((seconds < least_seconds)); then
        summary+=("$part: not run, for lack of time")
        status=1
        continue
    fi
    echo "== $part"
    began=$SECONDS
    code=0
    timeout --kill-after 20 "$seconds" tests/gpu/run.sh "$python" --one "$part" || code=$?
    case $code in
        0) outcome=passed ;;
        124 | 137) outcome="ran out of time" status=1 ;;
        *) outcome=FAILED status=1 ;;
    esac
    summary+=("$part: $outcome after $((SECONDS - began)) s")
done
printf '%s\n' "${summary[@]}"
exit "$status"
