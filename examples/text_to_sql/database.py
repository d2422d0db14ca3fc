"""Running a model's SQL without harm, and grading it by its results."""

import sqlite3
from collections import Counter
from contextlib import closing

MAX_ROWS = 100
MAX_BYTES = 2000  # of a query, and of any value or row that it makes
MAX_INSTRUCTIONS = 50_000  # of SQLite's virtual machine, which takes milliseconds
FUNCTIONS = {"abs", "avg", "coalesce", "count", "length", "like", "lower", "max", "min", "round", "sum", "upper"}


def run(script, query):
    """Return a query's rows in a new database that `script` builds in memory. Raise `sqlite3.Error` if it fails."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(f"PRAGMA temp_store = MEMORY; {script}")
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        database.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_BYTES)
        database.set_authorizer(_only_reading)
        database.set_progress_handler(lambda: True, MAX_INSTRUCTIONS)
        rows = database.execute(query).fetchmany(MAX_ROWS + 1)
    if len(rows) > MAX_ROWS:
        raise sqlite3.DataError(f"more than {MAX_ROWS} rows")
    return rows


def is_correct(query, reference, scripts):
    """Whether a query gives exactly the reference's rows, in any order, in every one of the databases.

    They have the same tables with other contents, so a constant or a lucky guess that passes one fails the others.
    """
    try:
        return all(Counter(run(script, query)) == Counter(run(script, reference)) for script in scripts)
    except sqlite3.Error:
        return False


def _only_reading(action, _table, name, *_):
    reads = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    computes = action == sqlite3.SQLITE_FUNCTION and name.lower() in FUNCTIONS
    return sqlite3.SQLITE_OK if reads or computes else sqlite3.SQLITE_DENY
