"""Read every byte of a store's builds, as a job would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from opcache.host.parallel import in_parallel
from opcache.model.errors import Gone, Refused, StoreDown, StoreError
from opcache.model.verdict import UNREADABLE, Verdict
from opcache.store.archive import fetch
from opcache.store.layout import Stored
from opcache.store.protocol import Store


def verify(store: Store, builds: Iterable[Stored], trusted: Sequence[str] | None) -> Iterator[Verdict]:
    """Yield a verdict on each build that still exists. It does not say whether the build fits any node."""

    def verdict(stored: Stored) -> Verdict | None:
        try:
            fetch(store, stored, trusted)
        except Refused as error:
            return Verdict(stored.build, None, error.cause, str(error))
        except Gone:
            return None
        except StoreDown:
            raise
        except StoreError as error:
            return Verdict(stored.build, None, UNREADABLE, str(error))
        return Verdict(stored.build, None)

    return filter(None, in_parallel(verdict, builds, store.workers))
