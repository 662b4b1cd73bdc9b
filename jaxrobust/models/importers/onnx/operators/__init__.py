"""The table of supported ONNX operators. To add one, give it an entry in its family's module."""

from jaxrobust.models.importers.onnx.operators import (
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    reductions,
    resize,
    shapes,
)

OPERATORS = {
    name: operator
    for family in (
        elementwise,
        indexing,
        linear,
        normalization,
        pooling,
        reductions,
        resize,
        shapes,
    )
    for name, operator in family.OPERATORS.items()
}
