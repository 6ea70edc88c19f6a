"""Keeps what was costly to build, within bounds, and builds each thing once, on a thread."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    def __init__(self, max_items: int, max_weight: int, weigh: Callable[[Value], int]) -> None:
        self._max_items, self._max_weight, self._weigh = max_items, max_weight, weigh
        self._kept: OrderedDict[Hashable, Value] = OrderedDict()
        self._weight = 0
        self._building: dict[Hashable, asyncio.Task[Value]] = {}

    def peek(self, key: Hashable) -> Value | None:
        value = self._kept.get(key)
        if value is not None:
            self._kept.move_to_end(key)
        return value

    async def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        if (value := self.peek(key)) is not None:
            return value
        if key not in self._building:
            self._building[key] = asyncio.create_task(self._build(key, build))
        return await asyncio.shield(self._building[key])

    def forget(self, key: Hashable) -> None:
        if key in self._kept:
            self._weight -= self._weigh(self._kept.pop(key))

    async def _build(self, key: Hashable, build: Callable[[], Value]) -> Value:
        try:
            value = await asyncio.to_thread(build)
        finally:
            del self._building[key]
        self._weight += self._weigh(value)
        while self._kept and (
            len(self._kept) >= self._max_items or self._weight > self._max_weight
        ):
            self.forget(next(iter(self._kept)))
        self._kept[key] = value
        return value
