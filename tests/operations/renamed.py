"""The next release of `billing`, with its classes renamed or reshaped."""

from celery_sagas import Context, Message, Saga, on_timeout, starts


def release(*, aliases=False, notes_type=list[str], note_type=str, has_notes=True):
    def formerly(name):
        return [name] if aliases else []

    class BillIssued(Message, aliases=formerly("InvoiceIssued")):
        number: str

    class CheckBill(Message, aliases=formerly("CheckPayment")):
        note: note_type

    class Bill(Saga, key="number", aliases=formerly("Invoice")):
        number: str
        if has_notes:
            notes: notes_type = None

        @starts
        def issued(self, message: BillIssued, ctx: Context) -> None: ...

        @on_timeout
        def check(self, timeout: CheckBill, ctx: Context) -> None: ...

    return Bill


def register(sagas):
    """Each test registers the release that it is about."""
