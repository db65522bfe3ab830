#!/usr/bin/env bash
# compile_once.sh CACHE COMPILER ARGUMENTS...
# Each way of installing compiles the same files, so this keeps the first result. It is used again
# only with the same flags, and if all of csrc/ has arrived unchanged.
set -euo pipefail
cache=$1 output='' previous='' flags=()
shift
for argument; do
  if [[ $previous == -o ]]; then
    output=$argument
  elif [[ $argument != -I* ]]; then # those name pip's temporary environments
    flags+=("$argument")
  fi
  previous=$argument
done
[[ $output && " $* " == *" csrc/"* ]] || exec "$@"

key=$({ echo "${flags[*]} ${NVCC_CCBIN-}"; find csrc -type f | sort | xargs sha256sum; } | sha256sum)
kept=$cache/${key%% *}
exec 9>"$kept.lock"
flock 9
if [[ -e $kept ]]; then
  cp "$kept" "$output"
else
  "$@"
  cp "$output" "$kept"
fi
