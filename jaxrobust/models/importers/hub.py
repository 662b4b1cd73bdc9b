"""Imports a model from the Hugging Face Hub."""

from pathlib import Path

from jaxrobust.errors import InputError, summarize_error
from jaxrobust.models.importers.base import ImportOptions
from jaxrobust.models.importers.pretrained import import_pretrained, is_transformers_config
from jaxrobust.models.importers.pretrained_modules import PROCESSOR_FILE_NAME
from jaxrobust.models.importers.weights_file import (
    CONFIG_FILE_NAME,
    PYTORCH_FILE_NAME,
    SAFETENSORS_FILE_NAME,
)
from jaxrobust.models.model import Model

_HUB_PREFIX = "hf://"


def is_hub_reference(source: object) -> bool:
    """Returns whether `source` is `hf://OWNER/NAME`, or `timm/NAME` and not an existing path.

    Only these prefixes access the network, so a mistyped path cannot download an untrusted model.
    """
    if not isinstance(source, str):
        return False
    if source.startswith("timm/"):
        return not Path(source).exists()
    return source.startswith(_HUB_PREFIX)


def import_hub_model(source: str, options: ImportOptions) -> Model:
    """Returns the model in the repository `source`, which is downloaded to the Hub's cache."""
    config_path = download_file(source, CONFIG_FILE_NAME)
    if config_path is None:
        raise InputError(f"{source} has no {CONFIG_FILE_NAME}.")
    if is_transformers_config(config_path):
        download_file(source, PROCESSOR_FILE_NAME)
    weights_path = download_file(source, SAFETENSORS_FILE_NAME)
    weights_path = weights_path or download_file(source, PYTORCH_FILE_NAME)
    if weights_path is None:
        raise InputError(f"{source} has neither {SAFETENSORS_FILE_NAME} nor {PYTORCH_FILE_NAME}.")
    return import_pretrained(weights_path, options, source)


def download_file(source: str, file_name: str) -> Path | None:
    """Returns the path of a repository's file in the Hub's cache, or None if it has no such file.

    Args:
        source: `hf://OWNER/NAME` or `timm/NAME`, optionally followed by `@` and a revision: a
            branch, a tag or a commit hash.
        file_name: The file's path within the repository.

    Raises:
        InputError: If the download fails, or the client is offline and the file is not cached.
    """
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    reference = source.removeprefix(_HUB_PREFIX)
    repository, _, suffix = reference.partition("@")
    revision = suffix or None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except LocalEntryNotFoundError as error:
        # The Hub is unreachable, but the cache also records files that are known to be absent.
        if huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision):
            return None
        raise _make_download_error(reference, error) from error
    except EntryNotFoundError:
        return None
    except Exception as error:  # The client propagates whatever its HTTP library raises.
        raise _make_download_error(reference, error) from error


def _make_download_error(reference: str, error: Exception) -> InputError:
    cause = summarize_error(error)
    return InputError(f"Cannot download {reference} from the Hugging Face Hub: {cause}")
