#!/usr/bin/env bash
# Runs `rankdiff compare` or `rankdiff merge` as a Slurm job. Options before the script's name override those below:
#
#   sbatch --nodes 4 --ntasks-per-node 8 rankdiff.sbatch compare TARGET GOLDEN -o result.h5
#
# RANKDIFF is the program, if it is not on the PATH. RANKDIFF_LAUNCHER is srun or mpirun.
#
#SBATCH --job-name=rankdiff
#SBATCH --output=rankdiff-%j.log
#SBATCH --time=00:30:00
set -euo pipefail

if [[ ${1:-} != compare && ${1:-} != merge ]]; then
  echo "usage: sbatch [options] rankdiff.sbatch compare|merge RUN... [options]" >&2
  exit 2
fi
# Slurm would report the exit status of a divergence as a failed job.
command=("${RANKDIFF:-rankdiff}" "$1" --exit-zero --timings "${@:2}")
tasks=${SLURM_NTASKS:-${SLURM_JOB_NUM_NODES:?submit this script with sbatch}}
cores=${SLURM_CPUS_PER_TASK:-1}

# Without PMIx, srun starts tasks that cannot find each other.
launcher=mpirun
[[ $(srun --mpi=list 2>&1) != *pmix* ]] || launcher=srun
case ${RANKDIFF_LAUNCHER:-$launcher} in
  # Since Slurm 22.05, srun does not inherit --cpus-per-task.
  srun) exec srun --mpi=pmix --ntasks "$tasks" --cpus-per-task "$cores" --kill-on-bad-exit "${command[@]}" ;;
  # Without binding, the processes on a host divide its allocated cores among their threads.
  mpirun) exec mpirun -np "$tasks" --bind-to none "${command[@]}" ;;
  *)
    echo "RANKDIFF_LAUNCHER must be srun or mpirun, but it is $RANKDIFF_LAUNCHER" >&2
    exit 2
    ;;
esac
