"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrobust.models.importers.onnx.operators.base import require_supported
from jaxrobust.runtime.batching import ceil_div

Integers = Sequence[int] | None  # An optional attribute with a value for each spatial axis.


class WindowAxis(NamedTuple):
    """A window along one spatial axis. All attributes are in elements.

    Attributes:
        length: The input's length, without padding.
        size: The number of elements that the window reads.
        stride: The distance between windows.
        dilation: The distance between the elements of a window.
        padding: The widths before and after the input.
    """

    length: int
    size: int
    stride: int
    dilation: int
    padding: tuple[int, int] = (0, 0)

    @property
    def extent(self) -> int:
        """The distance from a window's first element to its last, inclusive."""
        return (self.size - 1) * self.dilation + 1

    def compute_overhang(self) -> int:
        """Returns the padding that `ceil_mode` adds at the end, for a last, partial window."""
        padded_length = self.length + sum(self.padding)
        last_start = ceil_div(padded_length - self.extent, self.stride) * self.stride
        if last_start >= self.length + self.padding[0]:  # No window starts after the input.
            return 0
        return last_start + self.extent - padded_length


def make_window(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Integers,
    dilations: Integers,
    pads: Integers,
    auto_pad: str,
) -> list[WindowAxis]:
    """Returns the window along each of the spatial `lengths`, from ONNX's attributes."""
    require_supported("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    ones = [1] * len(lengths)
    window = []
    for index, values in enumerate(
        zip(lengths, kernel_shape, strides or ones, dilations or ones, strict=True)
    ):
        axis = WindowAxis(*values)
        if auto_pad.startswith("SAME"):
            last_start = (ceil_div(axis.length, axis.stride) - 1) * axis.stride
            total = max(last_start + axis.extent - axis.length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            axis = axis._replace(padding=(before, total - before))
        elif auto_pad == "NOTSET" and pads:
            axis = axis._replace(padding=(pads[index], pads[index + len(lengths)]))
        window.append(axis)
    return window
