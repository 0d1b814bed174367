#!/usr/bin/env bash
# Qwen2.5-32B, laid out for 16 or more GPUs of 80 GB (2 nodes of 8). --help lists the settings.
#   DATA=data.jsonl examples/qwen2_5/32B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen2.5-32B-Instruct} TP=${TP:-8} PP=${PP:-2} NNODES=${NNODES:-2}
exec "$(dirname "$0")/../launch.sh" "$@"
