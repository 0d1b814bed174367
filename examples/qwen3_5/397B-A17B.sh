#!/usr/bin/env bash
# Qwen3.5-397B-A17B, laid out for 256 or more GPUs of 80 GB (32 nodes of 8). --help lists the settings.
#   DATA=data.jsonl examples/qwen3_5/397B-A17B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen3.5-397B-A17B} TP=${TP:-8} PP=${PP:-16} EP=${EP:-8} NNODES=${NNODES:-32}
exec "$(dirname "$0")/../launch.sh" "$@"
