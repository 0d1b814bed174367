#!/usr/bin/env bash
# Qwen3-Next-80B-A3B, laid out for 32 or more GPUs of 80 GB (4 nodes of 8). --help lists the settings.
#   DATA=data.jsonl examples/qwen3_next/80B-A3B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen3-Next-80B-A3B-Instruct} TP=${TP:-4} PP=${PP:-4} EP=${EP:-8} NNODES=${NNODES:-4}
exec "$(dirname "$0")/../launch.sh" "$@"
