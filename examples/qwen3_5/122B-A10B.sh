#!/usr/bin/env bash
# Qwen3.5-122B-A10B, laid out for 64 or more GPUs of 80 GB (8 nodes of 8). --help lists the settings.
#   DATA=data.jsonl examples/qwen3_5/122B-A10B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen3.5-122B-A10B} TP=${TP:-8} PP=${PP:-4} EP=${EP:-8} NNODES=${NNODES:-8}
exec "$(dirname "$0")/../launch.sh" "$@"
