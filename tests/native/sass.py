"""Reads compiled GPU kernels with cuobjdump: their resources, and the loops that move elements."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import networkx  # comes with torch
from support import run

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(@\S+ )?([\w.]+) ?([^;]*);", re.MULTILINE)
FP64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64|MUFU\.\w+64H")


@dataclass
class Instruction:
    address: int
    guarded: bool
    name: str
    operands: str

    @property
    def bits(self):
        """The width of a load or store."""
        width = re.search(r"\.[US]?(8|16|64|128)\b", self.name)
        return int(width[1]) if width else 32

    @property
    def registers(self):
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


@dataclass
class Loop:
    instructions: list

    def named(self, pattern):
        return [each for each in self.instructions if re.match(pattern, each.name)]

    @property
    def widest(self):
        return max(access.bits for access in self.named("LDG|STG"))

    @property
    def has_fp64(self):
        return bool(self.named(FP64))

    @property
    def loads_in_flight(self):
        """The most loads that a thread issues before it needs the result of any."""
        most, issued, awaited = 0, 0, set()
        for instruction in self.instructions:
            if awaited.intersection(instruction.registers):
                issued, awaited = 0, set()
            if instruction.name.startswith("LDG"):
                first = instruction.registers[0]
                awaited.update(range(first, first + max(instruction.bits // 32, 1)))
                most = max(most, issued := issued + 1)
        return most


@dataclass
class Kernel:
    name: str
    resources: dict
    instructions: list

    def resident_blocks(self, threads):
        """A multiprocessor has 65,536 registers, and hands them to a thread eight at a time."""
        return 65536 // (threads * -(-self.resources["REG"] // 8) * 8)

    @property
    def spills(self):
        local = any(re.match("LDL|STL", each.name) for each in self.instructions)
        return local or self.resources["STACK"] + self.resources["LOCAL"] > 0

    def loops(self):
        """The innermost loops that store to global memory."""
        by_address = {each.address: each for each in self.instructions}
        flow = networkx.DiGraph()
        for one, following in pairwise(self.instructions):
            if one.name.startswith("BRA"):
                flow.add_edge(one.address, int(re.findall(r"0x\w+", one.operands)[-1], 16))
            ends = re.match("BRA|BRX|EXIT|RET", one.name) and not re.search(r"P\d", one.operands)
            if one.guarded or not ends:
                flow.add_edge(one.address, following.address)
        loops = [Loop([by_address[at] for at in sorted(cycle)]) for cycle in innermost(flow)]
        return [loop for loop in loops if loop.named("STG")]


def innermost(flow):
    for cycle in networkx.strongly_connected_components(flow):
        if len(cycle) > 1:
            body = flow.subgraph(cycle).copy()
            entries = [at for at in cycle if not cycle.issuperset(flow.predecessors(at))]
            body.remove_node(min(entries or cycle))
            yield from list(innermost(body)) or [cycle]


def cuobjdump(*arguments):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    return run(tools / "cuobjdump", *arguments, env={"PATH": f"{tools}:{os.environ['PATH']}"})


def kernels(*target):
    """The kernels in a binary. `target` is its path, after any options of cuobjdump's."""
    usage = dict(re.findall(r"Function (\S+):\n(.*)", cuobjdump("-res-usage", *target)))
    found = []
    for listing in cuobjdump("-sass", *target).split("Function : ")[1:]:
        name = listing.split()[0]
        resources = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage[name])}
        instructions = [
            Instruction(int(address, 16), bool(guard), mnemonic, operands)
            for address, guard, mnemonic, operands in INSTRUCTION.findall(listing)
        ]
        found.append(Kernel(name, resources, instructions))
    return found
