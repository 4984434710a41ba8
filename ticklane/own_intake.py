"""The lanes' writers inside a command, for when no daemon is running. They give way to one that starts."""

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lanes.engine import Engine
from lanes.loading import IntakeLostError
from lanes.stamps import Stamps
from store.database import Database, Session
from store.errors import StoreAwayError, StoreRefusedError
from store.intake import LocalIntake, Storing
from store.ledger import Identity
from store.spill import Spill
from store.transactions import StoreSink
from store.writer import Writer
from ticklane import decoding
from ticklane.errors import TicklaneError
from ticklane.files import has_daemon
from ticklane.servers import private_store
from ticklane.settings import Settings, mask

_LOOK_S = 0.1


@contextlib.contextmanager
def _writing(
    settings: Settings, url: str, failures: list[BaseException], on_failure: Callable[[], None]
) -> Iterator[Storing]:
    sizes = {"lanes": settings.lanes, "ring_ticks": settings.lanes, "series_max": settings.series_max}
    engine, stop = Engine(settings.policy(), window_bytes=0, **sizes), threading.Event()
    # It goes by the daemon's name, so that a daemon that starts fences it off.
    database = Database(
        url, Identity(settings.name, time.time_ns()), engine, ticks_url=settings.ticks_store, only_alone=True
    )
    threads: list[threading.Thread] = []

    def write(writer: Writer) -> None:
        try:
            writer.run(stop)
        except BaseException as error:
            failures.append(error)
            on_failure()

    try:
        with Session(database, "load").use(patient=True), tempfile.TemporaryDirectory() as nothing:
            spill = Spill(Path(nothing), engine, limit_bytes=0)
        sinks = [StoreSink(database, engine, lane.number, spilled_ns=spill.recovered_until_ns) for lane in engine.lanes]
        writers = [Writer(engine, lane, sinks[lane.number], spill, time.time_ns) for lane in engine.lanes]
        for writer in writers:
            threads.append(threading.Thread(target=functools.partial(write, writer), daemon=True))
            threads[-1].start()
        stamps, formats = Stamps(), functools.partial(decoding.formats_of, settings, with_kafka=False)
        yield Storing(
            engine=engine, database=database, writers=writers, stamps=stamps,
            new_rereader=lambda: decoding.rereader(engine.table, stamps, formats()),
            on_edit=decoding.follow_map(settings.folder, engine.table),
        )  # fmt: skip
    finally:
        stop.set()
        for lane in engine.lanes:
            lane.has_work.set()
        while any(thread.is_alive() for thread in threads):
            for session in database.sessions[:]:
                session.cut()
            time.sleep(0.005)
        for session in database.sessions[:]:
            session.close()


@contextlib.contextmanager
def own_intake(settings: Settings) -> Iterator[LocalIntake]:
    if not has_daemon(settings.folder) and any((settings.folder / "spill").glob("*.spill")):
        raise TicklaneError(
            f"Ticks wait in {settings.folder / 'spill'}. Start `ticklane run`, which stores them first."
        )
    failures, ending, closing = list[BaseException](), threading.Event(), threading.Lock()
    with contextlib.ExitStack() as stack:
        if not (url := settings.store or stack.enter_context(private_store(settings.folder, settings.cache_folder))):
            raise IntakeLostError
        try:
            storing = stack.enter_context(_writing(settings, url, failures, ending.set))
        except StoreAwayError as error:
            raise TicklaneError(mask(f"The store cannot be reached: {error}")) from None
        intake, running = LocalIntake(storing), stack.pop_all()

    def watch() -> None:
        while not ending.wait(_LOOK_S) and (settings.store or not has_daemon(settings.folder)):
            storing.database.cut_silent()
        intake.stop()
        with closing:
            running.close()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield intake
    finally:
        ending.set()
        with closing:
            running.close()
        if unexpected := [error for error in failures if not isinstance(error, StoreRefusedError)]:
            raise unexpected[0]
