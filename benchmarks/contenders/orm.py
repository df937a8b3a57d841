"""The application's ledger as a SQLAlchemy model."""

from sqlalchemy.orm import DeclarativeBase

from benchmarks.contenders import tables


class Base(DeclarativeBase):
    pass


class LedgerEntry(Base):
    __table__ = tables.ledger
