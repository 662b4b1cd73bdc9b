"""One of the processes of test_hosts.py. It runs every stage in one launch."""

import sys
from pathlib import Path

from jaxrobust import InputError
from jaxrobust.cli.commands import execute_command
from jaxrobust.runtime import distributed
from tests.helpers import make_pod_configs

address, process_index, data, trained_run, workdir = sys.argv[1:]
distributed.initialize_distributed(address, 2, int(process_index))
configs = make_pod_configs(data, trained_run)
for command, config in configs.items():
    summary = execute_command(command, config, f"{workdir}/{command}")
    Path(workdir, f"{command}{process_index}.txt").write_text(summary)

# Two invalid launches: with a different directory on each host, and with a different seed.
config = configs["evaluate"]
for seed, name in ((0, f"local{process_index}"), (int(process_index), "unequal")):
    config.seed = seed
    try:
        execute_command("evaluate", config, f"{workdir}/{name}")
    except InputError as error:
        print(error)
