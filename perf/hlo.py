"""Counts the work in a compiled TPU program's text. Unlike `cost_analysis()`, it counts a loop's body on each trip."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"([a-z]+\d*)\[([\d,]*)\](\{[^}]*\})?")
_VIEWS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call", "custom-call")
_PICKS = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # Done in place. The operand that holds the new part.


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    bytes: int
    in_hbm: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    literal: str  # Of a constant or a parameter.
    attributes: str
    body: list["Instruction"]  # Of a loop, a call or a fusion. The root is last.
    condition: list["Instruction"]

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def in_hbm(self) -> bool:
        return any(array.in_hbm for array in self.results)


def parse(text: str) -> list[Instruction]:
    """The entry computation."""
    computations: dict[str, list[Instruction]] = {}
    for name, lines in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}$", text, re.M | re.S):
        known: dict[str, Instruction] = {}
        for match in filter(None, map(_INSTRUCTION.match, lines.splitlines())):
            own, results, opcode, inside, attributes = match.groups("")
            if opcode == "conditional":
                raise ValueError(f"Cannot tell which branch of {own} runs")
            called = dict(re.findall(r"(body|calls|condition)=%([\w.-]+)", attributes))
            body, condition = (
                computations.get(called.get(key, ""), [])
                for key in ("body" if "body" in called else "calls", "condition")
            )
            operands = [known[operand] for operand in re.findall(r"%([\w.-]+)", inside)]
            arrays = [_array(*parts) for parts in _ARRAY.findall(results)]
            known[own] = Instruction(own, opcode, arrays, operands, inside, attributes, body, condition)
        computations[name] = list(known.values())
    return computations[name]


def executed(body: list[Instruction], trips: Callable[[Instruction], int]) -> Iterator[tuple[Instruction, int]]:
    """Each instruction outside a fusion, and how often it runs. `trips` is asked about loops with no fixed bound."""
    for instruction in body:
        if instruction.opcode != "while":
            yield instruction, 1
            continue
        test = instruction.condition[-1]
        fixed = test.opcode == "compare" and "direction=LT" in test.attributes and test.operands[1].opcode == "constant"
        count = int(test.operands[1].literal) if fixed else trips(instruction)
        yield from ((inner, count * times) for inner, times in executed(instruction.body, trips))


def matmul_flops(instruction: Instruction) -> int:
    """The compiler writes every matmul as a convolution, and some batch or contracting axes as its window."""
    if instruction.opcode != "convolution":
        return sum(map(matmul_flops, instruction.body))
    labels = re.findall(r"dim_labels=(\w+)_(\w+)->(\w+)", instruction.attributes)[0]
    arrays = (*instruction.operands, instruction)
    left, right, out = (
        dict(zip(axes, x.results[0].shape, strict=True)) for axes, x in zip(labels, arrays, strict=True)
    )
    window = dict(re.findall(r"(\w+)=([\dx_-]+)", "".join(re.findall(r"window=\{(.*?)\}", instruction.attributes))))
    count = 2 * out["b"] * out["f"] * right["i"]
    for axis in filter(str.isdigit, out):
        stride, dilation, pad = (
            int(window[key].split("x")[int(axis)].split("_")[0]) if key in window else default
            for key, default in (("stride", 1), ("lhs_dilate", 1), ("pad", 0))
        )
        reads = (at * stride + tap - pad for at in range(out[axis]) for tap in range(right[axis]))
        count *= sum(place % dilation == 0 and 0 <= place // dilation < left[axis] for place in reads)
    return count


def hbm_bytes(instruction: Instruction) -> int:
    """Read and written, without the padding of tiles. A slice reads only its part, as an update writes its own."""
    if instruction.opcode in _VIEWS:
        return 0
    starts, ends = (instruction.opcode.endswith(suffix) for suffix in ("-start", "-done"))
    read = sum(_read(instruction, index) for index, operand in enumerate(instruction.operands) if operand.in_hbm)
    return (0 if ends else read) + (0 if starts or not instruction.in_hbm else _written(instruction))


def _read(instruction: Instruction, index: int) -> int:
    if instruction.body:
        (parameter,) = (x for x in instruction.body if x.opcode == "parameter" and x.literal == str(index))
        return _used(parameter, instruction.body)
    if index == 0 and instruction.opcode in (*_PICKS, *_UPDATES):
        return instruction.bytes if instruction.opcode in _PICKS else 0
    return instruction.operands[index].bytes


def _used(value: Instruction, body: list[Instruction]) -> int:
    uses = [(user, index) for user in body for index, operand in enumerate(user.operands) if operand is value]
    parts = (_used(user, body) if user.opcode == "bitcast" else _read(user, index) for user, index in uses)
    return min(sum(parts), value.bytes) if uses else value.bytes


def _written(instruction: Instruction) -> int:
    if instruction.opcode in _UPDATES:
        return instruction.operands[_UPDATES[instruction.opcode]].bytes
    if instruction.opcode == "fusion":
        root = instruction.body[-1]
        parts = root.operands if root.opcode == "tuple" else [root]
        return sum(_written(part) for part, array in zip(parts, instruction.results, strict=False) if array.in_hbm)
    return _written(instruction.operands[0]) if instruction.opcode == "bitcast" else instruction.bytes


def _array(dtype: str, dims: str, layout: str) -> Array:
    shape, bits = tuple(map(int, re.findall(r"\d+", dims))), re.search(r"\d+", dtype)
    return Array(shape, math.prod(shape) * (int(bits[0]) if bits else 8) // 8, "S(" not in layout)
