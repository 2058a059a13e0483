"""The journal writer of `record()`: any thread queues events, and a background thread writes them.

The hot path is one C function, which returns 0, or queues nothing and returns a status code from ring.py:

    writer.push(writer.ring, prefilter, run, context, operation, target, start, flags, arguments, result)

`prefilter` is a cffi `sc_prefilter *`; passing the same object each time avoids a conversion. `start` is a
`get_monotonic_ns()` reading. The other fields are ints and bytes, as in format/events.py.
"""

from contextlib import ExitStack, suppress
from io import FileIO
from typing import Final

from shadowcap._errors import JournalError
from shadowcap._foreign_guards import real_os as os
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal import files, ring_file
from shadowcap._journal.concurrency import sleep_unpatched, start_thread, unpatched_thread
from shadowcap._journal.format import frames
from shadowcap._journal.format.frames import JournalHeader
from shadowcap._journal.ring import (
    MAX_RING_BYTES,
    MIN_RING_BYTES,
    Ring,
    generate_random_id,
    get_address,
    get_wall_clock_ns,
    push_call,
)
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._journal.write.producer import POLL_INTERVAL_SECONDS, BlockPolicy, RingProducer
from shadowcap._journal.write.retroactive_redaction import (
    JournalRedactor,
    needs_redaction,
    write_redacted_copy,
)

DEFAULT_RING_BYTES: Final = 8 << 20
_IDLE_TIMEOUT_MILLISECONDS: Final = 250


class JournalWriter:
    """Writes one journal file. A producer blocks while the ring is full, so no event is dropped."""

    def __init__(
        self,
        path: str,
        *,
        artifacts: dict[str, str],
        overwrite: bool = False,
        ring_size: int = DEFAULT_RING_BYTES,
    ) -> None:
        if not MIN_RING_BYTES <= ring_size <= MAX_RING_BYTES:
            raise ValueError(
                f"ring_size must be from {MIN_RING_BYTES} to {MAX_RING_BYTES} bytes, not {ring_size}"
            )
        self._session_id = generate_random_id()
        self.session = files.format_session_id(self._session_id)
        self.path = os.path.realpath(path)
        self.push = push_call
        self._overwrite = overwrite
        self._temporary_path = files.get_temporary_path(self.path, self._session_id)
        self._ring_path = files.get_ring_path(self.path, self._session_id)
        self._file = self._create_file()
        files.locked_files.add(self._file)
        self._memory = ring_file.map_memory(ring_size)
        self.ring = Ring(self._memory, self._session_id, get_address)
        self._ring_file = ring_file.RingFile(self._ring_path, self.ring, self._memory)
        self._map_ring_file()
        self._frame_writer = FrameWriter(self._file, self._session_id)
        self._block_policy = BlockPolicy(self.ring)
        producer = RingProducer(self.ring, self._block_policy)
        self.append = producer.append
        self.record_drop = producer.record_drop
        self._failure: BaseException | None = None
        self._running_lock = unpatched_thread.allocate_lock()
        self._closing_lock = unpatched_thread.allocate_lock()
        self._start_thread(
            create_journal_header(self.session, artifacts, "mapped" if self.ring.is_mirrored else "memory")
        )

    def flush(self) -> None:
        """Block until all events so far are synced to disk. Raise JournalError if a write has failed."""
        if self.ring.is_inherited or self._closing_lock.locked():
            return
        self._check_not_writer_thread()
        position = self.ring.position
        while self.ring.released_position < position and self._running_lock.locked():
            self.ring.wake_writer()
            sleep_unpatched(POLL_INTERVAL_SECONDS)
        try:
            with suppress(ValueError):  # another thread has closed the file, and synced it
                files.sync_file(self._file)
            files.sync_directory(self.path)
        except OSError as error:
            reraise_interrupt(error)
            self._record_failure(error)
        if self._failure:
            raise self._create_write_error(self._failure) from self._failure

    def close(self, redactor: JournalRedactor | None = None) -> None:
        """Seal the journal and move it to `path`.

        After a write error the partial file remains, unsealed, unless `redactor` finds a secret in it.
        """
        if not self._try_begin_close():
            return
        try:
            self._stop_thread()
            if self._failure:
                self._remove_if_unredacted(redactor)
                raise self._create_write_error(self._failure) from self._failure
            self._finalize_file(redactor)
            self._publish_file()
        except OSError as error:
            raise self._create_write_error(error) from error
        finally:
            self._release_resources()

    def discard(self) -> None:
        """Stop writing and remove the partial journal. A file that it would have overwritten is kept."""
        if not self._try_begin_close():
            return
        try:
            self._stop_thread()
            self._remove_files()
        except OSError as error:
            raise self._create_write_error(error) from error
        finally:
            self._release_resources()

    def _create_file(self) -> FileIO:
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with suppress(FileExistsError):
                return files.create_locked_file(self.path)
            if not os.path.isfile(self.path):
                raise JournalError(f"cannot write {self.path}: it is not a regular file")
            if not self._overwrite:
                raise JournalError(f"{self.path} already exists; pass overwrite=True to replace it")
            return files.create_locked_file(self._temporary_path)
        except OSError as error:
            raise self._create_write_error(error) from error

    def _map_ring_file(self) -> None:
        try:
            self._ring_file.ensure_mapped()
        except OSError as error:  # the ring still works without its mirror
            reraise_interrupt(error)

    def _start_thread(self, header: JournalHeader) -> None:
        self._running_lock.acquire()
        try:
            self._frame_writer.write_header(header)
            start_thread(self._run_write_loop)
        except (OSError, RuntimeError) as error:  # reported by flush() or close(), like any later write error
            self._record_failure(error)
            self._running_lock.release()

    def _run_write_loop(self) -> None:
        self._block_policy.writer_thread_id = unpatched_thread.get_ident()
        try:
            while self.ring.is_accepting or self.ring.released_position < self.ring.position:
                self.ring.wait(_IDLE_TIMEOUT_MILLISECONDS)
                self._check_intact()  # a write after a truncation would restore the file's size
                self._frame_writer.drain_ring(self.ring, self._memory)
                if self.ring.is_accepting:
                    self._map_ring_file()
            self._check_intact()
        except BaseException as error:
            self._record_failure(error)
        finally:
            self._block_policy.writer_thread_id = None
            self._running_lock.release()

    def _check_intact(self) -> None:
        if not self._frame_writer.is_intact():
            raise OSError("it was truncated or overwritten while it was being written")

    def _record_failure(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.ring.close()

    def _check_not_writer_thread(self) -> None:
        if unpatched_thread.get_ident() == self._block_policy.writer_thread_id:
            raise JournalError(f"cannot flush or close {self.path} from a finalizer on its writer thread")

    def _try_begin_close(self) -> bool:
        if self.ring.is_inherited:
            return False
        self._check_not_writer_thread()
        return self._closing_lock.acquire(blocking=False)

    def _stop_thread(self) -> None:
        self.ring.close()
        with self._running_lock:
            pass

    def _get_current_path(self) -> str:
        # Another writer that closes first moves this file from `path` to the temporary path.
        for path in (self.path, self._temporary_path):
            if files.is_file_at_path(self._file, path):
                return path
        raise FileNotFoundError("it was moved or deleted while it was being written")

    def _finalize_file(self, redactor: JournalRedactor | None) -> None:
        if redactor and needs_redaction(redactor, self._get_current_path()):
            self._redact_file(redactor)
        self._frame_writer.write_footer(self._block_policy.dropped_count)
        files.sync_file(self._file)

    def _redact_file(self, redactor: JournalRedactor) -> None:
        redacted_path = files.get_temporary_path(self.path, generate_random_id())
        with ExitStack() as rollback:
            rollback.callback(self._remove_files)  # these files are known to contain a secret
            redacted_file = rollback.enter_context(files.create_locked_file(redacted_path))
            rollback.callback(files.remove_file, redacted_path)
            self._frame_writer = FrameWriter(redacted_file, self._session_id)
            write_redacted_copy(redactor, self._get_current_path(), self._frame_writer)
            files.remove_file(self._ring_path)
            files.sync_file(redacted_file)
            os.replace(redacted_path, self._get_current_path())
            rollback.pop_all()
        files.close_file(self._file)
        self._file = redacted_file

    def _publish_file(self) -> None:
        files.remove_file(self._ring_path)
        if self._get_current_path() == self._temporary_path:
            if not self._overwrite:
                raise JournalError(
                    f"another recording has replaced {self.path}; this one is in {self._temporary_path}"
                )
            files.replace_journal(self._temporary_path, self.path)
        files.sync_directory(self.path)

    def _remove_files(self) -> None:
        files.remove_file(self._ring_path)
        with suppress(FileNotFoundError):
            os.unlink(self._get_current_path())

    def _remove_if_unredacted(self, redactor: JournalRedactor | None) -> None:
        # After a write error, writing a redacted copy would fail too.
        with suppress(JournalError, FileNotFoundError):
            if not redactor or not needs_redaction(redactor, self._get_current_path()):
                return
        self._remove_files()

    def _release_resources(self) -> None:
        self.ring.detach()
        self._memory.close()
        files.close_file(self._file)

    def _create_write_error(self, cause: BaseException) -> JournalError:
        reraise_interrupt(cause)
        return JournalError(f"cannot write {self.path}: {files.describe_error(cause)}")


def create_journal_header(session: str, artifacts: dict[str, str], ring: str) -> JournalHeader:
    return {
        "version": frames.VERSION,
        "session": session,
        "collector": "shadowcap-python",
        "started": get_wall_clock_ns(),
        "artifacts": dict(artifacts),
        "ring": ring,
    }
