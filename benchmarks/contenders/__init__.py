"""The same two processes, an invoice and an account, built on each system under test.

Every contender is a module with these functions:

    prepare()                  create its tables
    worker_command(index)      the command line of one worker
    issue(number, due, alert)  start an invoice; unless paid, it goes overdue at `due`, and then
                               writes an alert row if `alert` is set
    pay(number)                complete an invoice and drop its timeout
    order(account, number)     add a 30-day timeout to an account
    stored()                   what its database has committed, or None if it keeps nothing

Those that run the processes of `workloads.steps` have `begin(process, number)`, and need no
invoice. One that drains best from a queue of its own has `issue_into_backlog(number, due)`.
"""

from typing import NamedTuple


class Stored(NamedTuple):
    waiting: int
    """Pending timeouts."""
    finished: int
    """Invoices that were paid or went overdue."""
    written: int
    """Writes to the application's own tables."""
