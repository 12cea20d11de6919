"""Pagination. A page token holds the last key, so pages do not shift when items are added or removed."""

import base64
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar, get_type_hints

from fastapi import Depends, Query
from pydantic import BaseModel, create_model

from ...documents import fields_of
from ...errors import UsageError

T = TypeVar("T")
LARGEST_PAGE = 1000


@dataclass
class Paging:
    page_size: Annotated[int, Query(ge=0, description=f"At most {LARGEST_PAGE}; 0 for the default.")] = 0
    page_token: Annotated[str, Query(description="The next_page_token of the page before.")] = ""

    def page_of(
        self, items: Sequence[T], key: Callable[[T], Sequence[str]], default_size: int
    ) -> tuple[Sequence[T], str]:
        """`items` are sorted by `key`."""
        start = bisect_right(items, self._last_key(), key=lambda item: list(key(item))) if self.page_token else 0
        stop = start + self.size(default_size)
        return items[start:stop], token_after(key(items[stop - 1])) if stop < len(items) else ""

    def size(self, default: int) -> int:
        return min(self.page_size or default, LARGEST_PAGE)

    def last_number(self) -> int:
        """For a list sorted by descending number: the page starts below this number."""
        key = self._last_key() if self.page_token else ["9" * 18]
        if len(key) != 1 or not re.fullmatch("[0-9]{1,18}", key[0]):
            raise _invalid_token()
        return int(key[0])

    def _last_key(self) -> list[str]:
        try:
            key = json.loads(base64.urlsafe_b64decode(self.page_token))
        except (ValueError, RecursionError):
            key = None
        if not isinstance(key, list) or not all(isinstance(part, str) for part in key):
            raise _invalid_token()
        return key


Pages = Annotated[Paging, Depends()]


def token_after(key: Sequence[str]) -> str:
    return base64.urlsafe_b64encode(json.dumps(key).encode()).decode()


def _invalid_token() -> UsageError:
    return UsageError("page_token did not come from this server. Start again without it.", "invalid_page_token")


@dataclass(frozen=True)
class PagedReport:
    """The report's field `table` becomes a page's `items`. Its other lists appear only on the first page."""

    report: type
    table: str

    @cached_property
    def model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {name: (kind, ...) for name, kind in get_type_hints(self.report).items()}
        fields.update(items=fields.pop(self.table), next_page_token=(str, ...))
        return create_model(f"{self.report.__name__}Page", **fields)

    def page(self, report: object, paging: Paging) -> dict[str, Any]:
        fields = fields_of(report)
        rows = fields.pop(self.table)
        if paging.page_token:
            fields = {name: [] if isinstance(value, list) else value for name, value in fields.items()}
        positions, token = paging.page_of(range(len(rows)), lambda at: [f"{at:09}"], default_size=1000)
        return {**fields, "items": [rows[at] for at in positions], "next_page_token": token}
