"""Runs a jaxrobust command as several processes on this machine.

usage: python launch/local.py PROCESSES COMMAND [OPTION ...]

On a machine with GPUs, each process takes one. If one process fails, the others are stopped.
"""

import os
import signal
import socket
import subprocess
import sys
import time


def launch_processes(process_count: int, arguments: list[str]) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "jaxrobust", *arguments]
    command += [f"--coordinator={address}", f"--processes={process_count}"]
    processes = []
    try:
        for index in range(process_count):
            variables = {
                "JAX_COORDINATOR_BIND_ADDRESS": address,
                "JAX_LOCAL_DEVICE_IDS": str(index),
            }
            processes.append(
                subprocess.Popen([*command, f"--process={index}"], env=os.environ | variables)
            )
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                return int(any(statuses))
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdecimal() or not int(sys.argv[1]):
        sys.exit(__doc__)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
    sys.exit(launch_processes(int(sys.argv[1]), sys.argv[2:]))
