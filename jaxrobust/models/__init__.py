"""The built-in networks, the pytree that binds a network to its weights, and the importers."""

from jaxrobust.models.model import Architecture, Model

__all__ = ["Architecture", "Model"]
