"""`HostAggregator` against plain mpi4py on two processes. `workers_mpi.py` is what they run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 50ms"
# Without these, MPICH goes round the link through shared memory.
_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def main(tiny: bool = False) -> None:
    """Prints the rows. `tiny` only rehearses: its figures mean nothing."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"])
    env = os.environ | {"PATH": path, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    if shutil.which("mpiexec", path=path) is None:
        _skip("across workers", "mpiexec is missing; install mpi4py and mpich")
        return
    ranks = ["mpiexec", "-n", "2", sys.executable, "-m", "mpi4py", "-m", "benchmarks.workers_mpi"]
    ranks.append("tiny" if tiny else "full")
    where = {"cwd": Path(__file__).parents[1], "timeout": 900, "check": True}
    subprocess.run([*ranks, "small_leaves", "table"], env=env, **where)

    # The link is slowed in a network namespace of its own, which ends with the command.
    in_namespace = ["unshare", "-n", "sh", "-c", f'{_SLOW_LINK} && exec "$@"', "sh"]
    try:
        subprocess.run([*in_namespace, "true"], env=env, capture_output=True, **where)
    except (OSError, subprocess.CalledProcessError):
        _skip("delay=1 on a slow link", "it needs ip, tc and permission to run `unshare -n` (root)")
        return
    subprocess.run([*in_namespace, *ranks, "overlap"], env=env | _OVER_TCP, **where)


def _skip(work: str, reason: str) -> None:
    print(f"| {work} | | | not run: {reason} |", flush=True)


if __name__ == "__main__":
    main(tiny="--tiny" in sys.argv)
