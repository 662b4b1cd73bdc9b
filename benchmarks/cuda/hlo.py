"""Parses XLA's optimised HLO for a GPU into kernels, loops and branches, with their costs."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
_LAUNCHING = {"fusion", "custom-call", "copy", "sort", "fft", "convolution", "dot"}
_SLICING = {"gather", "dynamic-slice", "slice"}
_UPDATE_OPERAND = {"scatter": 2, "dynamic-update-slice": 1}  # These write in place.


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[tuple[int, list[int]]]:
        """The item size in bytes and the dimensions of each array of the result."""
        return [
            (max(int(bits or 8) // 8, 1), [int(x) for x in dimensions.split(",") if x])
            for _, bits, dimensions in _ARRAY.findall(self.shape)
        ]

    @property
    def byte_count(self) -> int:
        return sum(size * math.prod(dimensions) for size, dimensions in self.arrays)

    def get_attribute(self, pattern: str) -> str:
        """Returns the first group of `pattern` in the attributes, or an empty string."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch. `pallas_name` is empty unless it is one of the package's kernels."""

    name: str
    byte_count: int  # Read and written, each element once.
    flop_count: int  # Of products and convolutions.
    is_float32: bool
    pallas_name: str


@dataclasses.dataclass(frozen=True)
class Loop:
    body: list[Node]
    trip_count: int | None  # None if the host reads the condition on every iteration.


@dataclasses.dataclass(frozen=True)
class Conditional:
    branches: list[list[Node]]


type Node = Kernel | Loop | Conditional


def parse_program(text: str) -> list[Node]:
    """Returns what the entry computation of an optimised HLO module runs, in order."""
    module = _Module(text)
    return list(module.get_nodes(module.entry))


def walk_nodes(nodes: list[Node], repeat_count: int = 1) -> Iterator[tuple[Node, int]]:
    """Yields each node with the product of the static trip counts around it."""
    for node in nodes:
        yield node, repeat_count
        if isinstance(node, Loop):
            yield from walk_nodes(node.body, repeat_count * (node.trip_count or 1))
        elif isinstance(node, Conditional):
            for branch in node.branches:
                yield from walk_nodes(branch, repeat_count)


class _Module:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            matches = filter(None, map(_INSTRUCTION.fullmatch, body.splitlines()))
            self._computations[name] = {
                x[1]: Instruction(x[1], x[2], x[3], re.findall(r"%([\w.-]+)", x[4]), x[5] or "")
                for x in matches
            }
            if is_entry:
                self.entry = name

    def get_nodes(self, computation: str) -> Iterator[Node]:
        scope = self._computations[computation]
        for x in scope.values():
            if x.opcode == "while":
                body = list(self.get_nodes(x.get_attribute(r"body=%([\w.-]+)")))
                if trip_count := x.get_attribute(r'"known_trip_count":\{"n":"(\d+)"'):
                    yield Loop(body, int(trip_count))
                else:
                    condition = self.get_nodes(x.get_attribute(r"condition=%([\w.-]+)"))
                    yield Loop([*body, *condition], None)
            elif x.opcode == "conditional":
                yield Conditional([list(self.get_nodes(name)) for name in self._get_callees(x)])
            elif x.opcode in ("call", "async-start"):
                yield from self.get_nodes(self._get_callees(x)[0])
            elif x.opcode in _LAUNCHING and "AllocateBuffer" not in x.attributes:
                yield self._describe_kernel(x, scope)

    def _get_callees(self, instruction: Instruction) -> list[str]:
        names = re.findall(r"%([\w.-]+)", instruction.attributes)
        return [name for name in names if name in self._computations]

    def _describe_kernel(self, x: Instruction, scope: dict[str, Instruction]) -> Kernel:
        if x.opcode == "fusion":
            fused = self._computations[self._get_callees(x)[0]]
            byte_count = _count_fused_bytes(fused)
            products = [(y, fused) for y in fused.values()]
        else:
            # A library call's last result is a workspace of bytes.
            results = [y for y in x.arrays if x.opcode != "custom-call" or y[0] > 1]
            byte_count = sum(size * math.prod(dimensions) for size, dimensions in results)
            byte_count += sum(scope[name].byte_count for name in x.operands)
            products = [(x, scope)]
        flop_counts = {y.shape: _count_flops(y, inner) for y, inner in products}
        is_float32 = "bf16" not in max(flop_counts, key=flop_counts.get)
        is_pallas = x.get_attribute(r'custom_call_target="(mosaic_gpu)')
        pallas_name = x.get_attribute(r"jaxrobust_kernel_(\w+)") if is_pallas else ""
        return Kernel(x.name, byte_count, sum(flop_counts.values()), is_float32, pallas_name)


def _count_fused_bytes(fused: dict[str, Instruction]) -> int:
    """A sliced operand is read only where it is sliced, and an update writes only its window."""

    def count_read(source: Instruction) -> int:
        total = 0
        for user in (x for x in fused.values() if source.name in x.operands):
            if user.opcode == "bitcast":
                total += count_read(user)
            elif user.operands[0] != source.name or user.opcode not in {
                *_SLICING,
                *_UPDATE_OPERAND,
            }:
                return source.byte_count
            elif user.opcode in _SLICING:
                total += user.byte_count
        return min(total, source.byte_count)

    def count_written(result: Instruction) -> int:
        if result.opcode in ("tuple", "bitcast"):
            return sum(count_written(fused[name]) for name in result.operands)
        if result.opcode in _UPDATE_OPERAND:
            return fused[result.operands[_UPDATE_OPERAND[result.opcode]]].byte_count
        return result.byte_count

    read = sum(count_read(x) for x in fused.values() if x.opcode == "parameter")
    return read + count_written(list(fused.values())[-1])


def _count_flops(x: Instruction, scope: dict[str, Instruction]) -> int:
    target = x.get_attribute(r'custom_call_target="([^"]*)"')
    if not (x.opcode in ("dot", "convolution") or "cublas" in target or "$conv" in target):
        return 0
    lhs, rhs, result = (y.arrays[0][1] for y in (*map(scope.get, x.operands[:2]), x))
    if labels := x.get_attribute(r"dim_labels=([\w>-]+)"):
        output_labels = labels.split("->")[1]
        kernel, output = rhs, result
        if "BackwardInput" in target:
            output = lhs
        elif "BackwardFilter" in target:
            kernel, output = result, rhs
        return 2 * math.prod(kernel) * math.prod(output) // output[output_labels.index("f")]
    axes = x.get_attribute(r'lhs_contracting_dim\w+[=":]+[{\[]([\d,"]*)')
    return 2 * math.prod(result) * math.prod(lhs[int(axis)] for axis in re.findall(r"\d+", axes))
