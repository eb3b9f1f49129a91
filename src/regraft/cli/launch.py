"""`--devices N`: this same command in N processes on this machine."""

import os
import socket
import subprocess
import sys
import time

from regraft.errors import TrainingError

# Once one process has failed, the others get this long to say why they stop.
_GRACE_SECONDS = 5


def launch(count: int) -> int:
    """Returns the job's exit status. torchrun would do, but buries a user's mistake under its own traceback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))}
    shared = threads | dict(os.environ, WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    command = [sys.executable, "-m", "regraft", *sys.argv[1:]]
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]
    try:
        failed_at = None
        while None in (statuses := [process.poll() for process in processes]):
            failed_at = failed_at or (time.monotonic() if any(statuses) else None)
            if failed_at and time.monotonic() - failed_at > _GRACE_SECONDS:
                break
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    if any(statuses) and all(status is None or status <= 0 for status in statuses):
        raise TrainingError("A process of this job was killed. Run the same command with --resume to go on.")
    return max(status or 0 for status in statuses)
