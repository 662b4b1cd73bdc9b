"""The `jaxrobust` command. JAX is imported only once the arguments have been parsed."""

import gc
import os
import sys
import textwrap
import traceback
import warnings
from typing import NoReturn

import platformdirs
from absl import app, flags, logging

from jaxrobust._version import __version__
from jaxrobust.cli.configuration import resolve_config
from jaxrobust.cli.error_filters import install_abandoned_read_filters
from jaxrobust.cli.flag_hints import format_error
from jaxrobust.configs import list_config_names
from jaxrobust.errors import InputError, check_choice
from jaxrobust.runs.directory import resolve_workdir

_COMMANDS = ("demo", "train", "evaluate", "certify", "attack", "report")
_DEMO_WORKDIR = "runs/demo"
_USAGE_TEMPLATE = """\
jaxrobust {version}: attack, defend and certify image classifiers.

usage: jaxrobust COMMAND [--config=NAME_OR_FILE] [--workdir=DIR] [--config.FIELD=VALUE ...]
       jaxrobust report DIR [DIR ...] [--output=DIR]

  demo      Train on the embedded digits, then certify and attack held-out ones.
  train     Train a model, or a barrage's surrogates, in the run directory.
  evaluate  Measure that model's accuracy on test images, clean or corrupted.
  certify   Certify that model on test images.
  attack    Attack that model with its defense, and store the adversarial images.
  report    Make tables and plots of the runs in or below the given directories.

Run the same command again to resume an interrupted run.

  --config         FILE.py with get_config(), FILE.py:FUNCTION, or a shipped config:
{config_names}.
                   Without it, a command uses the config that the run has recorded.
  --workdir        The run directory. The demo's default is {demo_workdir}.
  --config.FIELD   Overrides a field, as in --config.threat.rotation=30.
  --distributed    Joins the other hosts of a Slurm, Open MPI or Cloud TPU job. Elsewhere, pass
                   --coordinator=HOST:PORT --processes=N --process=I instead.
  --output         The report's directory. The default is `report` in the first DIR.

example:
  jaxrobust train --config=mnist_rotation --workdir=runs/rotation \\
      --config.data.train=train.npz --config.data.test=test.npz
  jaxrobust certify --workdir=runs/rotation
  jaxrobust report runs/rotation"""

_CONFIG = flags.DEFINE_string("config", None, "A shipped config's name, or a Python file.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The run directory.")
_OUTPUT = flags.DEFINE_string("output", None, "The report's directory.")
_DISTRIBUTED = flags.DEFINE_bool("distributed", False, "Whether to detect the other hosts.")
_COORDINATOR = flags.DEFINE_string("coordinator", None, "The first host's address.")
_PROCESS_COUNT = flags.DEFINE_integer("processes", None, "The number of processes.")
_PROCESS_INDEX = flags.DEFINE_integer("process", None, "The index of this process, from 0.")


def run() -> None:
    """Runs the command in `sys.argv`. This is the console script's entry point."""
    gc.set_threshold(200_000, 50, 1000)  # Importing and tracing create many long-lived objects.
    install_abandoned_read_filters()
    app.run(_main, flags_parser=_parse_flags)


def _parse_flags(argv: list[str]) -> list[str]:
    """Parses the flags, and returns the other arguments. The overrides need the config first."""
    if len(argv) == 1 or {"-h", "-help", "--help"}.intersection(argv):
        print(_format_usage())
        sys.exit(0)
    if "--version" in argv:
        print(__version__)
        sys.exit(0)
    try:
        return flags.FLAGS(argv, known_only=True)
    except flags.Error as error:
        sys.exit(f"jaxrobust: {error}")


def _format_usage() -> str:
    config_names = textwrap.indent(textwrap.fill(", ".join(list_config_names()), 80), " " * 19)
    return _USAGE_TEMPLATE.format(
        version=__version__, config_names=config_names, demo_workdir=_DEMO_WORKDIR
    )


def _main(argv: list[str]) -> None:
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.ERROR)  # Orbax logs every save.
    warnings.formatwarning = lambda message, *_, **__: f"jaxrobust: warning: {message}\n"
    arguments = argv[1:]
    try:
        positionals = (argument for argument in arguments if not argument.startswith("-"))
        command = check_choice("The command", next(positionals, None), _COMMANDS)
        arguments.remove(command)
        text = (
            _run_report(arguments) if command == "report" else _run_experiment(command, arguments)
        )
        if text:
            print(text)
    except InputError as error:
        _exit_with_message(f"jaxrobust: {format_error(error)}", 1)
    except OSError as error:
        _exit_with_message(f"jaxrobust: {error}", 1)
    except KeyboardInterrupt:
        _exit_with_message("jaxrobust: Stopped. Run the same command again to continue.", 130)
    except Exception:
        _exit_with_message(traceback.format_exc(), 1)


def _exit_with_message(message: str, exit_status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(exit_status)  # `sys.exit` would wait for hosts that are waiting for this one.
    sys.exit(exit_status)


def _run_report(arguments: list[str]) -> str:
    """Reports on the directories in `arguments` and `--workdir`, and returns the text to print."""
    unexpected = [argument for argument in arguments if argument.startswith("-")]
    if _CONFIG.value:
        unexpected.append("--config")
    if unexpected:
        raise InputError(f"report takes run directories and --output=DIR, but not {unexpected[0]}.")
    from jaxrobust.experiments.reporting import report

    directories = [_WORKDIR.value, *arguments] if _WORKDIR.value else arguments
    return report(directories, _OUTPUT.value)


def _run_experiment(command: str, overrides: list[str]) -> str | None:
    """Runs a command that takes a config. Returns the text to print, or None on other hosts."""
    workdir = _WORKDIR.value or (_DEMO_WORKDIR if command == "demo" else None)
    if _OUTPUT.value:
        raise InputError(f"--output is only for report. {command} writes to --workdir=DIR.")
    if workdir is None:
        raise InputError(f"{command} needs --workdir=DIR, which is where its output goes.")
    resolve_workdir(workdir)  # Rejects a URL before this process waits for the others.
    _set_jax_defaults(command)
    config = resolve_config(command, _CONFIG.value, workdir, overrides)
    from jaxrobust.runtime import distributed

    pod_arguments = (_COORDINATOR.value, _PROCESS_COUNT.value, _PROCESS_INDEX.value)
    if _DISTRIBUTED.value or any(argument is not None for argument in pod_arguments):
        distributed.initialize_distributed(*pod_arguments)
    from jaxrobust.cli.commands import execute_command

    text = execute_command(command, config, workdir)
    return text if distributed.is_primary() else None


def _set_jax_defaults(command: str) -> None:
    """Sets JAX's environment variables, except those that the user has set."""
    if command != "train" and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        # Some JAX versions leave cores idle with one CPU device. Accelerators ignore this.
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = platformdirs.user_cache_dir("jaxrobust")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
