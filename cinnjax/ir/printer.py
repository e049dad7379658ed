"""The loop IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from cinnjax.ir.dtypes import BOOL
from cinnjax.ir.expr import Expr
from cinnjax.ir.loops import Alloc, Check, Fold, For, If, Stmt, Store, While

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}

# A longer expression gets a name and a line of its own.
_LONGEST = 60


def show(body: Iterable[Stmt]) -> str:
    return "\n".join(_Printer().lines(body, ""))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, thing: object, stem: str) -> str:
        if thing not in self.names:
            self.names[thing] = stem if stem[-1].isdigit() else f"{stem}{self.counts[stem]}"
            self.counts[stem] += 1
        return self.names[thing]

    def lines(self, body: Iterable[Stmt], indent: str) -> Iterator[str]:
        for stmt in body:
            texts: dict[Expr, str] = {}
            uses = Counter(arg for node in stmt.nodes for arg in node.args)
            for node in stmt.nodes:
                text = texts[node] = self.expression(node, [texts[arg] for arg in node.args])
                shared = uses[node] > 1 and node.args and node.op not in ("load", "linear")
                if shared or (len(text) > _LONGEST and uses[node]):
                    texts[node] = self.name(object(), "v")
                    yield f"{indent}{texts[node]} = {_bare(text)}"
            yield indent + self.header(stmt, [_bare(texts[operand]) for operand in stmt.operands])
            for position, inner in enumerate(stmt.bodies):
                if position and inner:
                    yield f"{indent}else:"
                yield from self.lines(inner, indent + "  ")

    def header(self, stmt: Stmt, operands: list[str]) -> str:
        match stmt:
            case Alloc(buffer):
                return f"{self.name(buffer, buffer.name)}: {buffer.dtype}[{buffer.size}]"
            case Store(target):
                return f"{self.name(target.attr, target.attr.name)}[{operands[0]}] = {operands[1]}"
            case Fold(accumulators, _, combiner):
                count = len(accumulators)
                values = (" * " if combiner.name == "add" else ", ").join(operands[count:])
                return f"{', '.join(operands[:count])} {combiner.name}= {values}"
            case For(axis, _, kind, _, width):
                note = kind.name.lower() + (f", {width} to a vector" if width > 1 else "")
                return f"for {self.name(axis, axis.attr)} in range({', '.join(operands) or axis.extent}):  # {note}"
            case If():
                return f"if {operands[0]}:"
            case Check():
                return f"if not ({operands[0]}): break"
        assert isinstance(stmt, While)
        return "while True:"

    def expression(self, node: Expr, args: list[str]) -> str:
        match node.op:
            case "const":
                return str(bool(node.attr) if node.dtype is BOOL else node.value)
            case "axis":
                return self.name(node, node.attr)
            case "load":
                return f"{self.name(node.attr, node.attr.name)}[{_bare(args[0])}]"
            case "linear":
                weighted = sorted(zip(node.attr[0], args, strict=True), key=lambda pair: -abs(pair[0]))
                parts = [arg if weight == 1 else f"{weight}*{arg}" for weight, arg in weighted]
                return f"({' + '.join(parts + [str(node.attr[1])] * bool(node.attr[1]))})".replace(
                    "+ -", "- "
                )
            case "floordiv" | "mod":
                return f"({args[0]} {'%' if node.op == 'mod' else '//'} {node.attr})"
            case "clamp":
                return f"clamp({_bare(args[0])}, {node.attr[0]}, {node.attr[1]})"
            case "convert":
                return f"{node.dtype}({_bare(args[0])})"
            case op if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
        return f"{node.op}({', '.join(map(_bare, args))})"


def _bare(text: str) -> str:
    """Only a whole sum or infix operation starts with a bracket."""
    return text[1:-1] if text.startswith("(") else text
