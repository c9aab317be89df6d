"""What journals need on PostgreSQL."""

# ruff: noqa: S608 (only constants and our own numbers are put into statements)

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ringfence.store.journal.backend import Batch
from ringfence.store.journal.in_sql import InSql
from ringfence.store.sql import SqlStore


class InPostgres(InSql):
    """Writers run side by side, and a commit's answer can be lost on the way."""

    _lock = " FOR UPDATE OF ringfence_heads"
    _skip = " FOR UPDATE SKIP LOCKED"  # A heartbeat waits for no commit, so none can deadlock.

    def __init__(self, store: SqlStore) -> None:
        super().__init__(store)
        self._settled = deque[int]()

    def commit(self, batch: Batch) -> None:
        super().commit(batch)
        self._settled.append(batch.stamp)

    def _is_new(self, db: Any, batch: Batch) -> bool:
        # The receipt commits with the batch. A second try waits here for the first one's outcome.
        statement = f"INSERT INTO ringfence_receipts VALUES ({batch.stamp}) ON CONFLICT DO NOTHING"
        with suppress(IndexError):
            statement += f"; DELETE FROM ringfence_receipts WHERE stamp = {self._settled.popleft()}"
        return bool(db.execute(statement).rowcount)

    def _numbers(self, db: Any, wanted: int) -> Iterator[int]:
        select = f"SELECT nextval('ringfence_heads_number_seq') FROM generate_series(1, {wanted})"
        return (number for (number,) in db.execute(select).fetchall())
