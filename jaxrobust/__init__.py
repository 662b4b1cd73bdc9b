"""How robust is an image classifier, really?"""

import lazy_loader

# The names in __init__.pyi load on first use, so `jaxrobust --help` imports neither JAX nor Orbax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
