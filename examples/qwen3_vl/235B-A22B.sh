#!/usr/bin/env bash
# Qwen3-VL-235B-A22B, laid out for 128 or more GPUs of 80 GB (16 nodes of 8). --help lists the settings.
#   DATA=data.jsonl examples/qwen3_vl/235B-A22B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen3-VL-235B-A22B-Instruct} TP=${TP:-8} PP=${PP:-16} EP=${EP:-8} NNODES=${NNODES:-16}
exec "$(dirname "$0")/../launch.sh" "$@"
