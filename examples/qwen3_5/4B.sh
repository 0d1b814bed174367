#!/usr/bin/env bash
# Qwen3.5-4B, laid out for 2 or more GPUs of 80 GB. --help lists the settings.
#   DATA=data.jsonl examples/qwen3_5/4B.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-Qwen/Qwen3.5-4B} TP=${TP:-2} PP=${PP:-1}
exec "$(dirname "$0")/../launch.sh" "$@"
