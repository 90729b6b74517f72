#!/usr/bin/env bash
# Times the kinds of attention call that have no scoreboard row. Arguments go to `tskernel bench`.
set -euo pipefail

# The base call's sizes, the format, and what each row changes.
bench() {
  local op=$1 base=$2 format=$3 shapes=() change
  for change in "${@:4}"; do shapes+=(--shape "$base,$change"); done
  tskernel bench "$op" --format "$format" "${shapes[@]}" "${arguments[@]}"
}

arguments=("$@")
decode=(mha_decode_with_kvcache batch=64,kv_len=4096)
extend=(mha_extend_with_kvcache batch=1,q_len=2048,kv_len=10240,is_causal=true)
heads=num_q_heads=32,num_kv_heads=8
plain=$heads,head_dim=128,page_size=64
sizes=("$plain" "$heads,head_dim=192,v_head_dim=128,page_size=64" num_q_heads=16,num_kv_heads=2,head_dim=512,page_size=64)
scaled=$plain,k_scale=0.5,v_scale=0.5,head_scales=mixed

bench "${decode[@]}" bf16 "${sizes[@]}" "$heads,head_dim=128,page_size=0,cache_leftpad=true" "$plain,q_len=8,tree_mask=true"
bench "${decode[@]}" bf16-e5m2kv "$scaled"
bench "${extend[@]}" bf16 "${sizes[@]}"
bench "${extend[@]}" bf16-e5m2kv "$scaled"
