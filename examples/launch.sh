#!/usr/bin/env bash
# The launcher behind every script in examples/. Run it with --help for its settings.
set -euo pipefail
# shellcheck source=../toolkits/shell.sh
source "$(dirname "$0")/../toolkits/shell.sh"

usage() {
    cat <<'END'
usage: DATA=FILE SCRIPT sft|dpo|pretrain [flags of `megatron-ext train`]

Settings are environment variables. A flag overrides the setting of the same name.
  MODEL              a folder or hub name
  DATA               a data file, folder, glob or shard prefix
  OUTPUT             default: runs/MODEL-TASK
  TP, PP, CP, EP     default: the script's layout, or 1
  SEQUENCE_PARALLEL  default: 1, which takes effect with TP above 1
  RECOMPUTE, OFFLOAD_OPTIMIZER
                     1 switches one on; default: 0
  MAX_LENGTH         default: 4096
  GLOBAL_BATCH_SIZE, MICRO_BATCH_SIZE, LR, EPOCHS, STEPS, LORA_RANK, BALANCE_LOSS
                     default: those of `megatron-ext train`
  GPUS_PER_NODE      ranks on each node; default: every GPU
  NNODES             above 1, run the script on each node with NODE_RANK (from 0) and MASTER_ADDR (node 0)
  MASTER_PORT        default: 29500; the next port is used too
  JOIN_TIMEOUT       seconds to wait for every node; default: 900
  MAX_RESTARTS       how often a failed run starts again from its newest checkpoint; default: 0
  SHUTDOWN_TIMEOUT   seconds that torchrun gives a signalled run to save; default: 600
  VERIFY=1           check this job against Transformers instead of training
  DRY_RUN=1          print the command and stop
END
}

case ${1:-} in
    sft | dpo | pretrain) task=$1 ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && fail "the first argument must be sft, dpo or pretrain, not '${1:-}'" ;;
esac
shift

given=" " previous=
for word in "$@"; do
    [[ $word != --* || ${word%%=*} == *" "* ]] || given+="${word%%=*} "
    case $previous in
        --tp) TP=$word ;;
        --model) MODEL=$word ;;
    esac
    case $word in
        --tp=*) TP=${word#--tp=} ;;
        --model=*) MODEL=${word#--model=} ;;
    esac
    previous=$word
done
has_flag() { [[ $given == *" $1 "* ]]; }

[[ -n ${MODEL:-} ]] || fail "set MODEL to a model folder or a hub name"
[[ -n ${DATA:-} ]] || has_flag --data || fail "set DATA to a data file or a shard prefix"
: "${OUTPUT:=runs/$(basename "$MODEL")-$task}" "${TP:=1}" "${PP:=1}" "${MAX_LENGTH:=4096}"
: "${NNODES:=1}" "${MASTER_PORT:=29500}" "${MAX_RESTARTS:=0}" "${JOIN_TIMEOUT:=900}" "${SHUTDOWN_TIMEOUT:=600}"
whole_number TP 1
whole_number NNODES 1
whole_number MAX_RESTARTS 0
whole_number SHUTDOWN_TIMEOUT 1
[[ -z ${GPUS_PER_NODE:-} ]] || whole_number GPUS_PER_NODE 1

action=train
if switched_on VERIFY 0; then action=verify; fi
options=(--task "$task")
for name in MODEL DATA OUTPUT TP PP CP EP MAX_LENGTH GLOBAL_BATCH_SIZE MICRO_BATCH_SIZE LR EPOCHS STEPS LORA_RANK \
    BALANCE_LOSS; do
    flag=--$(tr 'A-Z_' 'a-z-' <<<"$name")
    if [[ -n ${!name:-} ]] && ! has_flag "$flag"; then options+=("$flag" "${!name}"); fi
done
if ((TP > 1)) && switched_on SEQUENCE_PARALLEL 1; then options+=(--sequence-parallel); fi
if switched_on RECOMPUTE 0; then options+=(--recompute); fi
if switched_on OFFLOAD_OPTIMIZER 0; then options+=(--offload-optimizer); fi

if ((NNODES == 1 && MAX_RESTARTS == 0)); then
    command=(megatron-ext "$action")
    [[ -z ${GPUS_PER_NODE:-} ]] || options+=(--nproc "$GPUS_PER_NODE")
else
    if ((NNODES == 1)); then NODE_RANK=0 MASTER_ADDR=127.0.0.1; fi
    [[ -n ${MASTER_ADDR:-} && -n ${NODE_RANK:-} ]] ||
        fail "NNODES is $NNODES: set MASTER_ADDR to node 0's address and NODE_RANK to this node's number"
    whole_number NODE_RANK 0
    whole_number MASTER_PORT 1
    ((NODE_RANK < NNODES)) || fail "NODE_RANK is $NODE_RANK, but $NNODES nodes are numbered 0 to $((NNODES - 1))"
    # With the first variable, ranks start once every node has connected, and can name one that then falls silent.
    # With the second, they run the installed package even if the working folder is a checkout.
    # The last two are --shutdown-timeout and --signals-to-handle, in a form that a torchrun without them passes over.
    command=(env TORCH_ELASTIC_WORKER_IDENTICAL=1 PYTHONSAFEPATH=1 TORCH_ELASTIC_SHUTDOWN_TIMEOUT="$SHUTDOWN_TIMEOUT"
        "PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2,SIGXCPU"
        torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK"
        --nproc-per-node "${GPUS_PER_NODE:-gpu}" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"
        --max-restarts "$MAX_RESTARTS" -m megatron_ext "$action")
    ((MAX_RESTARTS == 0)) || options+=(--resume)
    whole_number JOIN_TIMEOUT 1
    if ((NNODES > 1)) && ! switched_on DRY_RUN 0; then
        python -P -m megatron_ext.parallel.launch.roll_call "$MASTER_ADDR" $((MASTER_PORT + 1)) "$NNODES" "$NODE_RANK" "$JOIN_TIMEOUT"
    fi
fi
print_and_run "${command[@]}" "${options[@]}" "$@"
