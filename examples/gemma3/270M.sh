#!/usr/bin/env bash
# Gemma 3 270M, laid out for 1 or more GPUs of 80 GB. --help lists the settings.
#   DATA=data.jsonl examples/gemma3/270M.sh sft|dpo [--flag ...]
export MODEL=${MODEL:-google/gemma-3-270m-it} TP=${TP:-1} PP=${PP:-1}
exec "$(dirname "$0")/../launch.sh" "$@"
