"""Parsers of config fields. Each takes the field's dotted name and its value.

A parser raises an InputError that names the field. `parse_section` stores that error in place of
the value, and reading the field raises it. A command thus rejects only the fields that it uses.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxrobust.defenses.distributions import Distribution
from jaxrobust.defenses.smoothing import DISTRIBUTIONS
from jaxrobust.errors import InputError
from jaxrobust.validation import check_count, check_number

type FieldParser = Callable[..., Any]

_MAX_STUDY_FACTORS = 100


class ConfigSection:
    """The base class of the config's dataclasses. Reading an invalid field raises InputError."""

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute name.

        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if isinstance(value, InputError):
                raise value
            return value


def convert_list_to_tuple(_name: str, value: object) -> Any:
    """Returns a list as a tuple, and any other value unchanged. This is the default parser."""
    return tuple(value) if isinstance(value, list) else value


def declare_field(parser: FieldParser, **options: Any) -> Any:
    """Returns a dataclass field whose value is `parser(name, value, **options)`."""
    return dataclasses.field(metadata={"parser": functools.partial(parser, **options)})


def declare_optional(parser: FieldParser = convert_list_to_tuple, **options: Any) -> Any:
    """Returns a field like `declare_field` that is None if the config holds 0, "" or None."""

    def parse_if_set(name: str, value: object) -> Any:
        if isinstance(value, int | float | str | None) and not value:
            return None
        return parser(name, value, **options)

    return declare_field(parse_if_set)


def parse_section[Section: ConfigSection](
    name: str,
    values: Mapping[str, Any],
    section_class: type[Section],
    *,
    reject_unknown: bool = False,
) -> Section:
    """Returns a `section_class` whose fields are parsed from `values`.

    Args:
        name: The section's name, or "" for the top level.
        values: The unparsed values by field name.
        section_class: A dataclass. A field without a declared parser is not validated here.
        reject_unknown: Whether a key that is not a field raises InputError. Set it where ignoring
            a misspelt field would change what a result means.
    """
    fields = dataclasses.fields(section_class)  # type: ignore[arg-type]
    if reject_unknown and (unknown := sorted({*values} - {field.name for field in fields})):
        raise InputError(f"The config has no such field: {name}.{unknown[0]}")
    arguments = {}
    for field in fields:
        dotted_name = f"{name}.{field.name}".lstrip(".")
        parser = field.metadata.get("parser", convert_list_to_tuple)
        try:
            arguments[field.name] = parser(dotted_name, values[field.name])
        except InputError as error:
            arguments[field.name] = error
    return section_class(**arguments)


def parse_fraction(text: str) -> float:
    """Parses a decimal number or a quotient of two, such as "0.5/255". Raises ValueError."""
    numerator, separator, denominator = text.partition("/")
    divisor = float(denominator) if separator else 1.0
    if not 0 < divisor < math.inf:
        raise ValueError(f"The denominator of {text!r} must be positive and finite.")
    return float(numerator) / divisor


def parse_range(name: str, value: object) -> Any:
    """Parses a number, a fraction as text, or a pair. `Threat` checks the limits."""
    if not isinstance(value, str):
        return convert_list_to_tuple(name, value)
    try:
        return parse_fraction(value)
    except ValueError:
        raise InputError(f"{name} must be a number, a fraction or a pair, got {value!r}.") from None


def parse_budgets(name: str, value: object) -> tuple[float, ...] | None:
    """Parses one or several numbers or fractions, such as "4/255,8/255". Returns None for none."""
    if isinstance(value, str):
        value = parse_names(name, re.sub(r"\s*/\s*", "/", value).strip("()[] "))
    budgets = value if isinstance(value, tuple | list) else [value]
    return tuple(check_number(name, parse_range(name, budget)) for budget in budgets) or None


def parse_distribution(name: str, value: Any) -> float | Distribution:
    """Parses a smoothing scale, or a distribution with its scale, such as "uniform:100".

    The last component of `name`, such as "blur", selects the allowed distributions.
    """
    if not isinstance(value, str):
        return value
    allowed = DISTRIBUTIONS[name.rpartition(".")[2]]
    classes = {distribution.name: distribution for distribution in allowed}
    class_name, _, scale = value.partition(":")
    try:
        return classes[class_name](parse_fraction(scale))
    except KeyError, ValueError:
        formats = " or ".join(f"{class_name}:NUMBER" for class_name in classes)
        raise InputError(f"{name} must be a number or {formats}, got {value!r}.") from None


def parse_names(name: str, value: object) -> tuple[str, ...]:
    """Parses a list of names that are separated by commas or spaces."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be a comma-separated list of names, got {value!r}.")
    return tuple(value.replace(",", " ").split())


def parse_counts(name: str, value: object, low: int = 1, high: int = 2**31 - 1) -> tuple[int, ...]:
    """Parses one or several integers in [low, high]."""
    counts = value if isinstance(value, tuple | list) and value else [value]
    return tuple(check_count(name, count, low, high) for count in counts)


def parse_factors(name: str, value: object) -> tuple[float, ...]:
    """Parses one or several factors of a study, and returns the distinct ones in rising order."""
    factors = value if isinstance(value, tuple | list) else [value]
    if not 0 < len(factors) <= _MAX_STUDY_FACTORS:
        raise InputError(f"{name} takes 1 to {_MAX_STUDY_FACTORS} factors, got {len(factors)}.")
    return tuple(sorted({check_number(name, factor, 1e-3, 1e3) for factor in factors}))


def parse_statistic(name: str, value: object) -> Any:
    """Parses a mean or standard deviation. Only "" is unset, because 0 is a valid mean."""
    return None if isinstance(value, str) and not value else convert_list_to_tuple(name, value)
