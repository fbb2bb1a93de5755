#!/bin/bash
# Runs your own job bare and tuned in turns, and measures both from outside. Give it your launch line:
#
#   sbatch --nodes=2 --time=04:00:00 evidence.sbatch srun ./app input
#
# It ends with evidence-JOB.json, which names no user, host or program. Variables:
#   EVIDENCE_PAIRS  how many runs of each kind (5)
#   EVIDENCE_WORK   if runs differ in length: a command that reads a run's output and prints how much it did
#   EVIDENCE_REST   seconds between runs (10), which also lets Slurm's accounting catch up
#   HPCTUNE_*       hpctune's options, such as HPCTUNE_MAX_SLOWDOWN=3
#SBATCH --exclusive
set -u
[ $# -gt 0 ] || { echo "evidence.sbatch: give your launch line, such as: srun ./app input" >&2; exit 2; }
folder=$PWD/evidence-$SLURM_JOB_ID
mkdir "$folder" && touch "$folder/metering" || exit

# One idle task on each node logs its meters throughout, so both kinds of run bear the same cost of that.
# shellcheck disable=SC2016
metering_step() {
  srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --mem=0 "$@" \
    hpctune run --policy monitor --sample-rate 1 --power-rate 5 --out "$folder/meters" -- \
    sh -c 'while [ -e "$0" ]; do sleep 1; done' "$folder/metering"
}

# That task must see all of its node's GPUs, however the job deals them out to its own tasks.
meter() {
  local gpus=${SLURM_GPUS_ON_NODE:-0} name
  for name in "${!SLURM_@}"; do
    case $name in *GPU* | *GRES* | *TRES*) unset "$name" ;; esac
  done
  ((gpus == 0)) || metering_step --gres="gpu:$gpus" --gpu-bind=none
  # Slurm refuses that step if some node has fewer GPUs. The meters then name those that they lack.
  [ -d "$folder/meters" ] || metering_step
}
meter </dev/null 2>"$folder/meters.log" &
metering=$!
until [ "$(find "$folder/meters/nodes" -name '*.json' 2>/dev/null | wc -l)" -ge "$SLURM_JOB_NUM_NODES" ]; do
  kill -0 $metering 2>/dev/null || { cat "$folder/meters.log" >&2; exit 1; }
  sleep 0.5
done

# The joules of all steps so far but the metering one, which is the first.
slurm_joules() {
  sacct --jobs="$SLURM_JOB_ID" --noheader --parsable2 --format=JobID,ConsumedEnergyRaw 2>/dev/null |
    awk -F'|' '$1 ~ /\.[1-9][0-9]*$/ && $2 < 1e15 { sum += $2 } END { printf "%.0f\n", sum }'
}

trial() {
  local out=$folder/$1 start end status before work=
  shift
  mkdir "$out"
  before=$(slurm_joules) start=$(date +%s.%N)
  "$@" >"$out/output" </dev/null
  status=$? end=$(date +%s.%N)
  sleep "${EVIDENCE_REST:-10}"
  [ -z "${EVIDENCE_WORK-}" ] || work=$(sh -c "$EVIDENCE_WORK" <"$out/output" | LC_ALL=C awk '$1 > 0 { print $1 + 0; exit }')
  printf '{"version": 1, "start_unix_s": %s, "end_unix_s": %s, "exit_status": %s, "slurm_energy_j": %s, "work": %s}\n' \
    "$start" "$end" $status $(($(slurm_joules) - before)) "${work:-null}" >"$out/trial.json"
}

# Each goes first in every other pair, so that a drift favours neither.
for ((pair = 1; pair <= ${EVIDENCE_PAIRS:-5}; pair++)); do
  ((pair % 2)) && trial "bare-$pair" env HPCTUNE_DISABLE=1 "$@"
  trial "tuned-$pair" hpctune run --out "$folder/tuned-$pair/run" -- "$@"
  ((pair % 2)) || trial "bare-$pair" env HPCTUNE_DISABLE=1 "$@"
done
rm "$folder/metering"
wait $metering

hpctune compare "$folder"/tuned-* --against "$folder"/bare-* --json >"$folder.json" || { rm "$folder.json"; exit 1; }
hpctune compare "$folder"/tuned-* --against "$folder"/bare-* && echo "These figures are also in $folder.json"
