"""The statement that only a CPU's schedule makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cinnjax.ir.expr import Expr
from cinnjax.ir.loops import Body, Stmt
from cinnjax.ir.rewrite import Rewrite


@dataclass(frozen=True, eq=False)
class Prefetch(Stmt):
    """Asks for the cache line that lies `ahead` elements past `element`. That may be outside any buffer."""

    element: Expr
    ahead: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.element, self.ahead)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return Prefetch(expr(self.element), expr(self.ahead))
