"""A pattern in a kernel: the blocks of keys that one block of queries visits, one after another."""

import math
from collections.abc import Callable, Iterable

from graphopt.backends.script import Expr, Variable, cast, divide_up, equal, kind, least, let, most, real, select, when
from graphopt.ir.blocks import Pattern


class Walk:
    """Three runs (the first blocks, the window and the last), and then the extras, best first.

    An extra is the best of those that come after the one before it, so no list is kept.
    """

    def __init__(self, pattern: Pattern, is_causal: bool, own: Expr, keys: Expr, head: Expr) -> None:
        """`own` is the block of queries, and `keys` counts the row's real tokens."""

        def number(value: int) -> Expr:
            return own * 0 + value

        blocks = let(divide_up(keys, pattern.block))
        self.own = own = let(most(least(own, blocks - 1), 0))
        end, reach = (least(own + 1, blocks), (own + 1) * pattern.block) if is_causal else (blocks, keys)
        self.is_global = let((reach <= pattern.dense_up_to) | (own < pattern.first) | (own >= end - pattern.last))
        extras = number(pattern.extras[0])
        for other, count in enumerate(pattern.extras):
            extras = extras if count == pattern.extras[0] else select(equal(head, other), number(count), extras)
        tail = let(end - pattern.last)
        low, high = let(most(own - pattern.window, pattern.first)), let(least(own + pattern.window + 1, tail))
        sees_all = let(self.is_global | (extras >= low - pattern.first + tail - high))
        self._first, self._low, self._high, self._tail, self._end, extras = (
            let(select(sees_all, dense, sparse))
            for dense, sparse in zip(
                (number(0), number(0), end, end, end, number(0)), (number(pattern.first), low, high, tail, end, extras)
            )
        )
        self._in_runs = let(self._first + (self._high - self._low) + (self._end - self._tail))
        self.count = let(self._in_runs + extras)
        self._block, self._score = Variable(number(-1)), Variable(real(math.inf))

    def step(
        self,
        number: Expr,
        preference: Callable[[Expr], Expr] | None,
        own_share: Callable[[Expr, Expr], Iterable[Expr]],
        together: Callable[[Callable[[Expr, Expr], Expr], Expr], Expr] = lambda choose, x: x,
    ) -> Expr:
        """The block to visit; `number` must count up from 0. Threads may each search a share, and then join."""
        in_window = let(self._low + (number - self._first))
        later = select(in_window < self._high, in_window, in_window - self._high + self._tail)
        block = Variable(select(number < self._first, number, later))
        if preference:
            with when(number >= self._in_runs):
                best, found = Variable(real(-math.inf)), Variable(self._end - 1)  # some block, even if all are NaN
                for run in (self._first, self._low), (self._high, self._tail):
                    for candidate in own_share(*run):
                        score, before = let(preference(candidate)), self._score.value
                        comes_after = (score < before) | ((score <= before) & (candidate > self._block.value))
                        with when(comes_after & (score > best.value)):
                            best.value, found.value = score, cast(candidate, kind(found.value))
                self._score.value = top = let(together(most, let(best.value)))
                self._block.value = together(least, let(select(best.value >= top, found.value, self._end - 1)))
                block.value = self._block.value
        return let(block.value)
