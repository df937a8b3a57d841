"""``sagas.limits``: seeing, changing and pausing limits while the workers run."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

from pydantic import ValidationError

from celery_sagas.api import keys
from celery_sagas.api.calls import Ceilings
from celery_sagas.api.errors import InvalidArgument, NotFound, problems, suggestion
from celery_sagas.api.events import Event
from celery_sagas.api.limits import check_name
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Log, WakeOutbox
from celery_sagas.engine.rows import Cause
from celery_sagas.events.models import EventView, event_of
from celery_sagas.events.search import EventQuery, EventSearch
from celery_sagas.limits.models import LimitStatus
from celery_sagas.limits.search import read_limit
from celery_sagas.limits.state import LimitState, Signed
from celery_sagas.limits.statements import LimitRows
from celery_sagas.operations.base import ForOperator, Listing
from celery_sagas.store.store import Store

SHARES_SHOWN = 20
_EVENTS = ("limit set", "limit reset", "limit paused", "limit resumed")

_Change = Callable[[LimitState, LimitRows, Signed], None]


class LimitList(Listing):
    """Shows, changes and pauses the limits in ``sagas_limits``. You get it as ``sagas.limits``.

    A change is stored in the database, reaches every worker, and outlasts a deploy.
    """

    def list(self, *, shares: int | None = SHARES_SHOWN) -> builtins.list[LimitStatus]:
        """Return every limit, in the order of their names.

        ``shares`` is the most tenants to show for each limit. None shows them all.
        """
        return [self._read(name, shares) for name in sorted(self._runtime.settings.limits)]

    def get(self, name: str, *, shares: int | None = SHARES_SHOWN) -> LimitStatus | None:
        """Return the limit that has this name, or None. ``shares`` is as for ``list``."""
        return self._read(name, shares) if self._is_known(name) else None

    def history(self, name: str) -> builtins.list[Event]:
        """Return the changes that were made to a limit within ``sagas_retention``, oldest first."""
        query = EventQuery(saga_types=[""], keys=[check_name("A limit", name)], events=_EVENTS)
        with self._runtime.connect() as store:
            return EventSearch(store.sql).page(query, None, None)[::-1]

    def set(
        self,
        name: str,
        *,
        concurrency: int | EllipsisType | None = ...,
        concurrency_per_share: int | EllipsisType | None = ...,
        rate: str | float | EllipsisType | None = ...,
        rate_per_share: str | float | EllipsisType | None = ...,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> None:
        """Override a limit's values in ``sagas_limits``, until you call ``reset``.

        A value that you leave out stays as it is. None removes that restriction.
        """
        named = {
            "concurrency": concurrency,
            "concurrency_per_share": concurrency_per_share,
            "rate": rate,
            "rate_per_share": rate_per_share,
        }
        values = _checked({key: value for key, value in named.items() if value is not ...})

        def change(state: LimitState, rows: LimitRows, signed: Signed) -> None:
            state.overrides, state.changed = state.overrides | values, signed
            rows.wake_shares(name, signed.at)

        self._change(name, "limit set", values, change, self._cause(actor, reason), session)

    def reset(
        self, name: str, *, actor: str | None = None, reason: str | None = None, session: Any = None
    ) -> None:
        """Go back to the values in ``sagas_limits``. A paused limit stays paused."""

        def change(state: LimitState, rows: LimitRows, signed: Signed) -> None:
            state.overrides, state.changed = {}, None
            rows.wake_shares(name, signed.at)

        self._change(name, "limit reset", {}, change, self._cause(actor, reason), session)

    def pause(
        self,
        name: str,
        *,
        share: object = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> None:
        """Stop the tasks of a limit, or of one ``share``, from starting. Running tasks go on."""
        self._set_paused(name, share, self._cause(actor, reason), session, is_paused=True)

    def resume(
        self,
        name: str,
        *,
        share: object = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> None:
        """Let a limit's tasks, or one share's, start again after a pause or a ``BackOff``.

        Resuming a limit does not resume a share that was paused separately.
        """
        self._set_paused(name, share, self._cause(actor, reason), session, is_paused=False)

    def _set_paused(
        self, name: str, share: object, cause: Cause, session: Any, *, is_paused: bool
    ) -> None:
        text = None if share is None else check_name("share", keys.key_part(share))

        def change(state: LimitState, rows: LimitRows, signed: Signed) -> None:
            own = None if text is None else rows.share(name, text, signed.at)
            if own and not (is_paused or own.paused or own.backed_off_until):
                self._on_needless_resume(name, str(text))
            if own:
                state.paused_shares += is_paused - bool(own.paused)
            throttle = own or state
            throttle.paused = signed if is_paused else None
            throttle.backed_off_until = throttle.backed_off_until if is_paused else None
            if own:
                own.turn_at = None if is_paused else signed.at
                rows.save_shares(name, [own])

        event = "limit paused" if is_paused else "limit resumed"
        self._change(name, event, {} if text is None else {"share": text}, change, cause, session)

    def _on_needless_resume(self, name: str, share: str) -> None:
        """A program may resume a share without knowing whether it is paused."""

    def _change(
        self,
        name: str,
        event: str,
        details: dict[str, Any],
        change: _Change,
        cause: Cause,
        session: Any,
    ) -> None:
        if not self._is_known(name):
            raise InvalidArgument(self._unknown(name))

        def work(draft: Draft, store: Store) -> None:
            rows = LimitRows(store.sql)
            state = rows.lock(name)
            change(state, rows, Signed(draft.now, cause.actor, cause.reason))
            state.may_lend = True
            rows.save(name, state)
            entry = Event(event, draft.now, "", name, None, changes=details)
            entry.actor, entry.reason = cause.actor, cause.reason
            draft.extend([Log(entry, in_journal=False), WakeOutbox()])

        self._transact(session, work)

    def _read(self, name: str, shares: int | None) -> LimitStatus:
        if shares is not None and (type(shares) is not int or shares < 0):
            raise InvalidArgument(f"shares={shares!r:.100} is not a whole number of 0 or more.")
        with self._runtime.connect() as store:
            return read_limit(store.sql, name, self._runtime.settings.limits[name].ceilings, shares)

    def _is_known(self, name: object) -> bool:
        return isinstance(name, str) and name in self._runtime.settings.limits

    def _unknown(self, name: object) -> str:
        guess = suggestion(str(name), self._runtime.settings.limits)
        return f"sagas_limits has no limit named {name!r:.100}.{guess}"


class LimitOperations(ForOperator, LimitList):
    def detail(self, name: str, *, shares: int | None = SHARES_SHOWN) -> LimitStatus:
        """Return the limit, or raise ``NotFound``."""
        return self._read(self.known(name), shares)

    def known(self, name: str) -> str:
        """Return the name, or raise ``NotFound``."""
        if not self._is_known(name):
            raise NotFound(self._unknown(name))
        return name

    def set_typed(self, name: str, typed: Mapping[str, Any], reason: str | None) -> None:
        """Set the values that a person gave. The word "none" lifts one."""
        given: dict[str, Any] = {
            key: None if str(value).strip().lower() == "none" else value
            for key, value in typed.items()
        }
        self.set(name, **given, reason=reason)

    def shown_history(self, name: str) -> builtins.list[EventView]:
        return [event_of(each) for each in self.history(self.known(name))]

    def _on_needless_resume(self, name: str, share: str) -> None:
        """A misspelt share must not seem to have been resumed."""
        raise InvalidArgument(
            f"The share {share!r} of {name} has no pause or back-off of its own to end."
        )


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    if not given:
        raise InvalidArgument(f"Give at least one of {', '.join(Ceilings.model_fields)}.")
    try:
        return Ceilings(**given).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = problems(error).replace("Value error, ", "")
        raise InvalidArgument(f"The limit was not changed. {problem}.") from None
