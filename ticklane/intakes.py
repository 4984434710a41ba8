"""Finds who is to store files: the daemon if it is running, and otherwise the command itself."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import cast

import psycopg

from lanes.loading import Intake, IntakeError, IntakeLostError
from store.database import connection_options
from store.errors import OccupiedError, StoreRefusedError
from ticklane import locate, remote_intake, settings
from ticklane.errors import TicklaneError
from ticklane.files import has_daemon
from ticklane.settings import Settings, mask

log = logging.getLogger("ticklane")

# How long a daemon that is known to run may take to answer, as while it starts or stops.
_DAEMON_WAIT_S = 60
_FOREIGN_WAIT_S = 5


def _writes_store(url: str, application: str) -> bool:
    query = "select from pg_stat_activity where datname = current_database() and starts_with(application_name, %s)"
    try:
        with psycopg.connect(**connection_options(url)) as connection:
            return bool(connection.execute(query, [application]).rowcount)
    except psycopg.Error as error:
        raise TicklaneError(mask(f"The store cannot be reached: {' '.join(str(error).split())}")) from None


@contextlib.contextmanager
def _open(chosen: Settings, *, daemon_only: bool) -> Iterator[Intake]:
    is_ours = has_daemon(chosen.folder)
    # Whoever names a data folder, and no address, does not mean a daemon on another folder.
    if is_ours or chosen.store or chosen.http != settings.DEFAULT_HTTP or chosen.data == settings.Settings().data:
        with remote_intake.connect(locate.daemon(chosen)) as remote:
            if remote and (
                daemon_only or not chosen.store or _writes_store(chosen.store, remote.greeting["application"])
            ):
                if remote.greeting["version"] != version("ticklane"):
                    raise TicklaneError(f"The daemon is ticklane {remote.greeting['version']}. Use the same version.")
                yield cast(Intake, remote)
                return
    if daemon_only or (is_ours and not chosen.store):
        raise IntakeLostError
    if not chosen.store and chosen.http != settings.DEFAULT_HTTP and chosen.data == settings.Settings().data:
        log.warning("No daemon answers at %s, so the private store in %s is used", chosen.http, chosen.folder)
    from ticklane.own_intake import own_intake

    with own_intake(chosen) as intake:
        yield intake


def with_intake[T](
    chosen: Settings, work: Callable[[Intake], T], *, claim: bool = True, daemon_only: bool = False
) -> T:
    """Do some work, again from its start each time that the writer changes."""
    lost = told = time.monotonic()
    while True:
        try:
            with _open(chosen, daemon_only=daemon_only) as intake:
                try:
                    while claim and not intake.claim():
                        told = _tell(told)
                    return work(intake)
                finally:
                    lost = time.monotonic()
        except IntakeLostError:
            if has_daemon(chosen.folder) and time.monotonic() - lost > _DAEMON_WAIT_S:
                raise TicklaneError(f"The daemon that runs on {chosen.folder} does not answer.") from None
        except OccupiedError as error:
            if error.daemons and time.monotonic() - lost > _FOREIGN_WAIT_S:
                raise TicklaneError(
                    f"The daemon {error.daemons[0]!r} writes this store, and does not answer at "
                    f"{locate.http_url(chosen)}. Pass its --http."
                ) from None
        except (IntakeError, StoreRefusedError) as error:
            raise TicklaneError(mask(str(error))) from None
        told = _tell(told)
        time.sleep(random.uniform(0.2, 0.6))


def _tell(told: float) -> float:
    if time.monotonic() - told < 3:
        return told
    log.info("Waiting for another load to end, or for the daemon to start or catch up")
    return time.monotonic() + 60
