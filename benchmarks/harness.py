"""python -m benchmarks.harness: how long does a fresh harness take over a 31-day invoice?"""

import argparse
import statistics
import sys
import time
from datetime import timedelta

from celery_sagas.testing import Harness
from examples.overdue_invoices.saga import InvoiceIssued, InvoiceOverdue, OverdueInvoice

ALLOWED_MS = 50


def one_invoice() -> float:
    """Milliseconds to open a harness, let an invoice go overdue, check that and close it."""
    began = time.perf_counter()
    with Harness(OverdueInvoice) as harness:
        due = harness.now + timedelta(days=30)
        harness.send(InvoiceIssued(number="A-1", due=due, country="DE"))
        harness.advance(timedelta(days=31))
        assert harness.messages(InvoiceOverdue) == [InvoiceOverdue(number="A-1")]
    return (time.perf_counter() - began) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = max(parser.parse_args().runs, 2)
    first = one_invoice()
    times = [one_invoice() for _ in range(runs)]
    median, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(f"The process's first harness, which also compiles the SQL: {first:.1f} ms")
    print(f"{runs} more: median {median:.1f} ms, 95th percentile {p95:.1f} ms")
    return 0 if median < ALLOWED_MS else 1


if __name__ == "__main__":
    sys.exit(main())
