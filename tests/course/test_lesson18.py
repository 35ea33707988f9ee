import json
import re
from pathlib import Path

import pytest

from retrylab.course.lesson18.shop import TABLES

from .sources import replace_in_source

HEAD = """
import sqlite3, time

FIND = "SELECT id FROM orders WHERE customer = ? AND key = ?"
INSERT = "INSERT INTO orders (customer, key, item, quantity) VALUES (?, ?, ?, ?)"
TAKE = "UPDATE stock SET units = units - ? WHERE item = ? AND units >= ?"
ENQUEUE = "INSERT INTO outbox (order_id) VALUES (?)"

def place_order_once(sql, customer, key, item, quantity):"""

INSERT_FIRST = f"""{HEAD}
    try:
        number = sql.execute(INSERT, (customer, key, item, quantity)).lastrowid
    except sqlite3.IntegrityError:
        return sql.execute(FIND, (customer, key)).fetchone()[0]
    if not sql.execute(TAKE, (quantity, item, quantity)).rowcount:
        return None
    sql.execute(ENQUEUE, (number,))
    sql.commit()
    return number
"""

LOCK_FIRST = f"""{HEAD}
    sql.execute("BEGIN IMMEDIATE")
    if seen := sql.execute(FIND, (customer, key)).fetchone():
        return seen[0]
    stock = sql.execute("SELECT units FROM stock WHERE item = ?", (item,)).fetchone()
    if not stock or stock[0] < quantity:
        return None
    sql.execute("UPDATE stock SET units = ? WHERE item = ?", (stock[0] - quantity, item))
    number = sql.execute(INSERT, (customer, key, item, quantity)).lastrowid
    sql.execute(ENQUEUE, (number,))
    sql.commit()
    return number
"""

WRAPPED = """
attempt = place_order_once

def place_order_once(sql, *order):
    while True:
        try:
            return attempt(sql, *order)
        except sqlite3.OperationalError:
            sql.rollback()
            time.sleep(0.5)
""".replace("*order", "customer, key, item, quantity")

RETRIES_ITSELF = INSERT_FIRST.replace("def place_order_once", "def attempt") + replace_in_source(
    WRAPPED, "attempt = place_order_once\n", ""
)
FIND_EXISTING = (
    "    if seen := sql.execute(FIND, (customer, key)).fetchone():\n        return seen[0]\n"
)
TRY = "    try:\n        number"
SEND = "    sql.execute(ENQUEUE"
TEST_STOCK = (
    "    if not sql.execute(TAKE, (quantity, item, quantity)).rowcount:\n        return None\n"
)
READ_STOCK = """\
    stock = sql.execute("SELECT units FROM stock WHERE item = ?", (item,)).fetchone()
    if not stock or stock[0] < quantity:
        return None
"""

CORRECT_ANSWERS = {
    "inserts first": INSERT_FIRST,
    "locks first": LOCK_FIRST,
    "takes an exclusive lock": replace_in_source(LOCK_FIRST, "IMMEDIATE", "EXCLUSIVE"),
    "reads in a transaction, which SQLite isolates": replace_in_source(
        LOCK_FIRST, " IMMEDIATE", ""
    ),
    "retries by itself": RETRIES_ITSELF,
}

WRONG_ANSWERS = {
    "checks, then inserts": (
        replace_in_source(LOCK_FIRST, '    sql.execute("BEGIN IMMEDIATE")\n', ""),
        "four copies at once",
        "IntegrityError",
    ),
    "never commits": (
        replace_in_source(INSERT_FIRST, "    sql.commit()\n", ""),
        "an order and its repeats",
        "not in orders",
    ),
    "treats a repeat as a rejection": (
        replace_in_source(INSERT_FIRST, "sql.execute(FIND, (customer, key)).fetchone()[0]", "None"),
        "an order and its repeats",
        "its repeat returned None",
    ),
    "returns the row": (
        replace_in_source(INSERT_FIRST, ".fetchone()[0]", ".fetchone()"),
        "an order and its repeats",
        "as an int",
    ),
    "replaces the order": (
        replace_in_source(INSERT_FIRST, "INSERT INTO orders", "INSERT OR REPLACE INTO orders"),
        "an order and its repeats",
        "its repeat returned 42",
    ),
    "ignores the conflict, and takes stock again": (
        replace_in_source(
            replace_in_source(INSERT_FIRST, "INSERT INTO orders", "INSERT OR IGNORE INTO orders"),
            SEND,
            "    number = sql.execute(FIND, (customer, key)).fetchone()[0]\n" + SEND,
        ),
        "an order and its repeats",
        "the stock must be 8. It is 4",
    ),
    "forgets the outbox": (
        replace_in_source(INSERT_FIRST, "    sql.execute(ENQUEUE, (number,))\n", ""),
        "an order and its repeats",
        "never ship",
    ),
    "returns the outbox's id": (
        replace_in_source(
            LOCK_FIRST, SEND + ", (number,))", "    number = " + SEND[4:] + ", (number,)).lastrowid"
        ),
        "an order and its repeats",
        "returned 1, and its repeat returned 41",
    ),
    "does not scope the key to the customer": (
        replace_in_source(LOCK_FIRST, "WHERE customer = ? AND", "WHERE ? IS NOT NULL AND"),
        "one key from two customers",
        "which is the id of the order of 'ada'",
    ),
    "refills the outbox on a repeat": (
        replace_in_source(
            LOCK_FIRST,
            "        return seen[0]",
            '        sent = "SELECT 1 FROM outbox WHERE order_id = ?"\n'
            "        if not sql.execute(sent, seen).fetchone():\n"
            "            sql.execute(ENQUEUE, seen)\n"
            "            sql.commit()\n"
            "        return seen[0]",
        ),
        "a repeat a year after",
        "outbox twice",
    ),
    "commits a rejected order": (
        replace_in_source(INSERT_FIRST, "        return None", "        return sql.commit()"),
        "one lamp too few",
        "leave no row behind",
    ),
    "never sells the last unit": (
        replace_in_source(INSERT_FIRST, "units >= ?", "units > ?"),
        "the last two lamps",
        "only if there is too little stock",
    ),
    "tests the stock before the key": (
        replace_in_source(INSERT_FIRST, TRY, READ_STOCK + TRY),
        "the last two lamps",
        "its repeat returned None",
    ),
    "interpolates text into SQL": (
        replace_in_source(
            LOCK_FIRST, "FIND, (customer, key)", """FIND.replace("?", "'%s'") % (customer, key)"""
        ),
        "unusual keys",
        "syntax error",
    ),
    "treats an empty key as absent": (
        replace_in_source(
            LOCK_FIRST,
            "if seen := sql.execute(FIND, (customer, key)).fetchone():",
            "if key and (seen := sql.execute(FIND, (customer, key)).fetchone()):",
        ),
        "unusual keys",
        "IntegrityError",
    ),
    "reads the stock before it holds a lock": (
        replace_in_source(
            replace_in_source(
                INSERT_FIRST, TEST_STOCK, "    sql.execute(TAKE, (quantity, item, -99))\n"
            ),
            TRY,
            FIND_EXISTING + READ_STOCK + TRY,
        ),
        "lamps for three",
        "is oversold",
    ),
    "commits the order before its message": (
        replace_in_source(INSERT_FIRST, SEND, "    sql.commit()\n" + SEND),
        "never repeats",
        "never ship",
    ),
    "treats an unknown outcome as a rejection": (
        replace_in_source(RETRIES_ITSELF, "sql.rollback()", "return None"),
        "never repeats",
        "returned None, but it is in orders",
    ),
    "treats an unknown outcome as success": (
        replace_in_source(
            INSERT_FIRST,
            TRY,
            "    try:\n        sql.execute('BEGIN IMMEDIATE')\n"
            "    except sqlite3.OperationalError:\n        return 41\n" + TRY,
        ),
        "one fault",
        "returned 41",
    ),
    "gives the stock back after an error at the commit": (
        replace_in_source(
            INSERT_FIRST,
            "    sql.commit()\n",
            "    try:\n        sql.commit()\n    except sqlite3.OperationalError:\n"
            "        with sql:\n"
            "            sql.execute(TAKE, (-quantity, item, 0))\n        raise\n",
        ),
        "never repeats",
        "the stock must be 8. It is 10",
    ),
    "reads the key and the stock before it holds a lock": (
        replace_in_source(INSERT_FIRST, TRY, FIND_EXISTING + READ_STOCK + TRY),
        "one fault",
        "its repeat returned None",
    ),
    "always raises database is locked": (
        f"{HEAD}\n    raise sqlite3.OperationalError('database is locked')\n",
        "an order and its repeats",
        "must not raise",
    ),
}


@pytest.mark.parametrize("name", CORRECT_ANSWERS)
def test_place_order_once_check_accepts_correct_answers(name, grade_source):
    verdict = grade_source("place_order_once", CORRECT_ANSWERS[name])
    assert verdict.status == "passed", verdict.message


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_place_order_once_check_rejects_incorrect_answer_with_reason(name, grade_source):
    source, case, expected_text = WRONG_ANSWERS[name]
    verdict = grade_source("place_order_once", source)
    assert verdict.status == "failed", verdict.message
    assert case in verdict.case.lower() and expected_text in verdict.message, (
        verdict.case,
        verdict.message,
    )


def test_exercise_notebook_schema_matches_check_schema():
    notebook = Path(__file__).parents[2] / "exercises" / "18_effects_in_sql.ipynb"
    text = "".join("".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"])
    assert re.findall(r"(?s)```sql(.*?)```", text) == [TABLES]
