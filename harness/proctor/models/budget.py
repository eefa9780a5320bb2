"""Cost limits for one run, and for a calendar month of the runs in one results directory.

Each call first reserves its maximum possible cost. While reservations could exhaust a limit, new calls wait.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from proctor.errors import TrialCancelledError, TrialError
from proctor.utils.processes import is_process_alive

if TYPE_CHECKING:
    import sqlite3

LEDGER_FILE_NAME = ".proctor-spend-v1.sqlite"
MAX_RESERVATION_AGE_SEC = 3600
POLL_INTERVAL_SEC = 0.02

_ROUNDING_TOLERANCE_USD = 1e-12
_CREATE_TABLE_SQL = """CREATE TABLE IF NOT EXISTS spend (
    month TEXT, run TEXT, pid INTEGER, usd REAL, held REAL, at REAL, PRIMARY KEY (month, run, pid))"""
_UPSERT_SQL = """INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (month, run, pid)
    DO UPDATE SET usd = usd + excluded.usd, held = excluded.held, at = excluded.at"""


class Budget:
    """Tracks reserved and spent cost. Processes share the monthly total through a SQLite ledger."""

    def __init__(self, run_limit_usd: float | None, monthly_limit_usd: float | None) -> None:
        self.has_limit = run_limit_usd is not None or monthly_limit_usd is not None
        self.spent_usd = 0.0
        self.exhausted_reason: str | None = None
        """Describes the limit that stopped the run."""
        self._run_limit_usd = run_limit_usd
        self._monthly_limit_usd = monthly_limit_usd
        self._reservations_usd: list[float] = []
        self._ledger_path: Path | None = None
        self._run_id = ""
        self._database: sqlite3.Connection | None = None

    def open_ledger(self, results_directory: Path, run_id: str, min_spent_usd: float = 0.0) -> None:
        """Use the ledger in `results_directory`, and load what `run_id` spent before it was resumed.

        `min_spent_usd` is the cost of the run's stored trials. It is a lower bound, because the run
        directory may have been restored without the ledger.
        """
        self._ledger_path = results_directory / LEDGER_FILE_NAME
        self._run_id = run_id
        if not self.has_limit:
            return
        with self._open_transaction() as database:
            (recorded_usd,) = database.execute(
                "SELECT total(usd) FROM spend WHERE run = ?", [run_id]
            ).fetchone()
        self.spent_usd = max(recorded_usd, min_spent_usd)
        if self.spent_usd or self._monthly_limit_usd:
            self._update_exhausted_reason()

    async def reserve_cost(self, max_cost_usd: float) -> None:
        """Wait until `max_cost_usd` can be reserved. The caller must then call `commit_cost`.

        Raises TrialCancelledError if a limit has been reached.
        """
        if not (self.has_limit and max_cost_usd):
            return
        while not self._try_reserve_cost(max_cost_usd):
            if self.exhausted_reason:
                raise TrialCancelledError(self.exhausted_reason)
            await asyncio.sleep(POLL_INTERVAL_SEC)

    def commit_cost(self, reserved_usd: float, cost_usd: float) -> None:
        """Release the reservation of `reserved_usd`, and charge the call's actual `cost_usd`."""
        if self.has_limit and reserved_usd:
            self._reservations_usd.remove(reserved_usd)
        self.spent_usd += cost_usd
        has_monthly_limit = self._monthly_limit_usd is not None
        if self._ledger_path and (cost_usd or (reserved_usd and has_monthly_limit)):
            try:
                with self._open_transaction() as database:
                    self._write_entry(database, cost_usd)
            except TrialError:
                if has_monthly_limit:
                    raise
        if self.has_limit and cost_usd:
            self._update_exhausted_reason()

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _update_exhausted_reason(self) -> None:
        self._try_reserve_cost(0.0)

    def _try_reserve_cost(self, amount_usd: float) -> bool:
        """Reserve `amount_usd` and return True if no limit is fully spent or reserved."""
        if not self._check_limit(
            "--max-cost", self._run_limit_usd, self.spent_usd, sum(self._reservations_usd)
        ):
            return False
        if self._monthly_limit_usd is None or not self._ledger_path:
            if amount_usd:
                self._reservations_usd.append(amount_usd)
            return True
        with self._open_transaction() as database:
            spent_usd, reserved_usd = _read_monthly_totals(database)
            if not self._check_limit("--max-monthly-cost", self._monthly_limit_usd, spent_usd, reserved_usd):
                return False
            if amount_usd:
                self._reservations_usd.append(amount_usd)
                self._write_entry(database, 0.0)
        return True

    def _check_limit(self, flag: str, limit_usd: float | None, spent_usd: float, reserved_usd: float) -> bool:
        """Return whether `limit_usd` allows another call. Sets `exhausted_reason` if it is fully spent."""
        if limit_usd is not None and spent_usd >= limit_usd - _ROUNDING_TOLERANCE_USD:
            self.exhausted_reason = f"the budget is spent: ${spent_usd:.4f} of ${limit_usd:g} ({flag})"
        return not self.exhausted_reason and (limit_usd is None or spent_usd + reserved_usd < limit_usd)

    def _write_entry(self, database: "sqlite3.Connection", cost_usd: float) -> None:
        """Add `cost_usd` to this process's ledger row, and update the row's reserved total."""
        reserved_usd = 0.0 if self._monthly_limit_usd is None else sum(self._reservations_usd)
        row = [_get_current_month(), self._run_id, os.getpid(), cost_usd, reserved_usd, time.time()]
        database.execute(_UPSERT_SQL, row)

    @contextmanager
    def _open_transaction(self) -> Iterator["sqlite3.Connection"]:
        import sqlite3

        assert self._ledger_path
        try:
            if self._database is None:
                self._database = sqlite3.connect(self._ledger_path, timeout=30, isolation_level=None)
                self._database.executescript(
                    f"PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE; {_CREATE_TABLE_SQL}"
                )
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield self._database
        except sqlite3.Error as error:
            raise TrialError(
                f"cannot update the cost ledger {self._ledger_path} ({error}); "
                "put --out in a writable directory, or move the file if it is corrupt"
            ) from None


def _read_monthly_totals(database: "sqlite3.Connection") -> tuple[float, float]:
    """Return the cost that all runs have spent, and the cost that they have reserved, in this month."""
    month = _get_current_month()
    (spent_usd,) = database.execute("SELECT total(usd) FROM spend WHERE month = ?", [month]).fetchone()
    reserved_usd = 0.0
    reservations = database.execute("SELECT held, pid, at FROM spend WHERE month = ? AND held > 0", [month])
    for amount_usd, pid, updated_at in reservations.fetchall():
        if time.time() - updated_at < MAX_RESERVATION_AGE_SEC and is_process_alive(pid):
            reserved_usd += amount_usd
        else:  # A killed run never recorded the actual cost of its last calls.
            spent_usd += amount_usd
    return spent_usd, reserved_usd


def _get_current_month() -> str:
    return time.strftime("%Y-%m", time.gmtime())
