"""The loop IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.cpu import Prefetch
from cinnjax.ir.dtypes import BOOL
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.gpu import Barrier, Shuffle, Stores
from cinnjax.ir.loops import Alloc, Binding, Check, Fold, For, If, Invoke, Stmt, Store, While

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}

# A longer expression gets a name and a line of its own.
_LONGEST = 60


def show(body: Iterable[Stmt], names: Mapping[Buffer, str] | None = None) -> str:
    """With the same `names`, several listings agree on what they call each buffer."""
    return "\n".join(Printer(names).lines(body, ""))


def buffer_names(body: Iterable[Stmt]) -> dict[Buffer, str]:
    printer = Printer()
    return {buffer: printer.buffer(buffer) for stmt in body for buffer in stmt.accesses}


class Printer:
    def __init__(self, names: Mapping[Buffer, str] | None = None) -> None:
        self.names: dict[object, str] = dict((names or {}).items())
        self.taken = set(self.names.values())
        self.counts: Counter[str] = Counter()

    def name(self, thing: object, stem: str) -> str:
        """The stem with a new number, unless it has one already."""
        while thing not in self.names:
            name = stem if stem[-1].isdigit() else f"{stem}{self.counts[stem]}"
            self.counts[stem] += 1
            if name is stem or name not in self.taken:
                self.names[thing] = name
        return self.names[thing]

    def buffer(self, buffer: Buffer) -> str:
        return self.name(buffer, buffer.name)

    def shared(self, nodes: Iterable[Expr]) -> set[Expr]:
        """The parts that are worth a name, as several of the nodes use them."""
        uses = Counter(arg for node in nodes for arg in node.args)
        return {node for node in uses if uses[node] > 1 and node.args and node.op not in ("load", "linear")}

    def lines(self, body: Iterable[Stmt], indent: str) -> Iterator[str]:
        for stmt in body:
            if isinstance(stmt, Invoke):
                yield f"{indent}{stmt.routine.symbol}({', '.join(self.slices(stmt))})"
                continue
            texts: dict[Expr, str] = {}
            shared = self.shared(stmt.nodes)
            for node in stmt.nodes:
                text = texts[node] = self.expression(node, [texts[arg] for arg in node.args])
                if node in shared or (len(text) > _LONGEST and node not in stmt.operands):
                    texts[node] = self.name(object(), "v")
                    yield f"{indent}{texts[node]} = {bare(text)}"
            operands = [texts[operand] for operand in stmt.operands]
            yield indent + self.header(stmt, operands if _has_factors(stmt) else [*map(bare, operands)])
            for position, inner in enumerate(stmt.bodies):
                if position and inner:
                    yield f"{indent}else:"
                yield from self.lines(inner, indent + "  ")

    def slices(self, call: Invoke) -> Iterator[str]:
        texts: dict[Expr, str] = {}
        for node in walk(call.starts):
            texts[node] = self.expression(node, [texts[arg] for arg in node.args])
        for load, start, along in zip(call.slices, call.starts, call.elements, strict=True):
            yield f"{self.buffer(load.buffer)}[{bare(texts[start])}:][:{along.extent}]"

    def header(self, stmt: Stmt, operands: list[str]) -> str:
        match stmt:
            case Alloc(buffer):
                return f"{self.buffer(buffer)}: {buffer.dtype}[{buffer.size}]"
            case Store(target):
                return f"{self.buffer(target.buffer)}[{operands[0]}] = {operands[1]}"
            case Fold(accumulators, _, combiner):
                count = len(accumulators)
                values = (" * " if _has_factors(stmt) else ", ").join(operands[count:])
                return f"{', '.join(operands[:count])} {_INFIX.get(combiner.name, combiner.name)}= {values}"
            case For(axis, _, dependence, _, binding, width):
                note = (dependence if binding is Binding.NONE else binding).name.lower()
                note += f", {width} to a vector" if width > 1 else ""
                span = ", ".join(operands) or axis.extent
                return f"for {self.name(axis, axis.name)} in range({span}):  # {note}"
            case If():
                return f"if {operands[0]}:"
            case Check():
                return f"if not ({operands[0]}): break"
            case Prefetch():
                return f"prefetch({operands[0]}, ahead={operands[1]})"
            case Barrier(width):
                return f"barrier({width} threads)"
            case Shuffle(target, _, mode, distance, width):
                name = self.buffer(target.buffer)
                return f"{name}[{operands[0]}] = shuffle_{mode}({operands[1]}, {distance}, {width} threads)"
            case Stores(places):
                name, count = self.buffer(places[0].buffer), len(places)
                return f"{name}[{', '.join(operands[:count])}] = {', '.join(operands[count:])}"
        assert isinstance(stmt, While)
        return "while True:"

    def expression(self, node: Expr, args: list[str]) -> str:
        match node.op:
            case "const":
                return str(bool(node.literal) if node.dtype is BOOL else node.value)
            case "axis":
                return self.name(node, node.name)
            case "load":
                return f"{self.buffer(node.buffer)}[{bare(args[0])}]"
            case "linear":
                return f"({_sum(args, node.weights, node.constant)})"
            case "floordiv" | "mod":
                return f"({args[0]} {'%' if node.op == 'mod' else '//'} {node.divisor})"
            case "clamp":
                return f"clamp({bare(args[0])}, {node.low}, {node.high})"
            case "convert":
                return f"{node.dtype}({bare(args[0])})"
            case op if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
        return f"{node.op}({', '.join(map(bare, args))})"


def _has_factors(stmt: Stmt) -> bool:
    return isinstance(stmt, Fold) and stmt.combiner.name == "add" and len(stmt.values) == 2


def _sum(atoms: list[str], weights: Iterable[int], constant: int) -> str:
    """The greatest weight comes first, but a positive term opens the sum if there is one."""
    weighted = sorted(zip(weights, atoms, strict=True), key=lambda pair: -abs(pair[0]))
    parts = [(w < 0, atom if abs(w) == 1 else f"{abs(w)}*{atom}") for w, atom in weighted]
    parts += [(constant < 0, str(abs(constant)))] if constant else []
    opening = next((n for n, (is_negative, _) in enumerate(parts) if not is_negative), 0)
    is_negative, first = parts.pop(opening)
    return "-" * is_negative + first + "".join(f" {'-' if minus else '+'} {text}" for minus, text in parts)


def bare(text: str) -> str:
    """Only a whole sum or infix operation starts with a bracket."""
    return text[1:-1] if text.startswith("(") else text
