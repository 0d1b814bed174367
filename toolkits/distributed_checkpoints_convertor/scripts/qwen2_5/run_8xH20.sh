#!/usr/bin/env bash
# Takes the arguments of Pai-Megatron-Patch's script of this name. Flags that follow go to `megatron-ext convert`.
set -euo pipefail
# shellcheck source=../../../pai_arguments.sh
source "$(dirname "$0")/../../../pai_arguments.sh"

read_arguments "MODEL_SIZE LOAD_DIR SAVE_DIR MG2HF USE_CUDA PR [HF_DIR]" "$@"
one_of USE_CUDA true false # either way the CPU does the work, and the result is the same
[[ ${RANK:-0} == 0 ]] || exit 0 # one node converts everything
convert_checkpoint qwen2_5 "$LOAD_DIR" "$SAVE_DIR" --format torch_dist
