#!/usr/bin/env bash
# Qwen3-Omni-30B-A3B, laid out for 16 or more GPUs of 80 GB (2 nodes of 8). --help lists the settings.
#   DATA=data.jsonl examples/qwen3_omni/30B-A3B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen3-Omni-30B-A3B-Instruct} TP=${TP:-2} PP=${PP:-2} EP=${EP:-8} NNODES=${NNODES:-2}
exec "$(dirname "$0")/../launch.sh" "$@"
