"""Reads the data in a pickle, without importing or calling anything that it references."""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any


class Placeholder:
    """Replaces any class or function of a pickle.

    Attributes:
        qualified_name: The dotted name of the class or function that it replaces.
        state: The argument of the object's `__setstate__`.
    """

    qualified_name = "object"
    state: Any = None

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> Placeholder:
        return Placeholder()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: object) -> None:
        pass

    def extend(self, _: object) -> None:
        pass


def load_pickle_data(
    file: IO[bytes],
    encoding: str,
    substitutes: Mapping[str, object] = {},
    load_persistent: Callable[[Any], object] = Placeholder,
) -> Any:
    """Returns the unpickled object, with a `Placeholder` for every class and function.

    Args:
        file: Positioned at the start of a pickle.
        encoding: That of Python 2's strings, as in `pickle.load`.
        substitutes: The objects to use instead of a `Placeholder`, by dotted name.
        load_persistent: Returns the object for a persistent id.
    """

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            qualified_name = f"{module}.{name}"
            if qualified_name in substitutes:
                return substitutes[qualified_name]
            # A pickle can set attributes on the result, so each reference gets a new subclass.
            return type("Placeholder", (Placeholder,), {"qualified_name": qualified_name})

        def persistent_load(self, persistent_id: Any) -> object:
            return load_persistent(persistent_id)

    return RestrictedUnpickler(file, encoding=encoding).load()
