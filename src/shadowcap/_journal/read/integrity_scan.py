"""Determines which frames of a file are valid: from its index, or by scanning every byte and the ring."""

from typing import Final, NamedTuple

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import ring_file
from shadowcap._journal.format import frames
from shadowcap._journal.format.frames import ANY_RUN, FRAME_HEADER_BYTES, MAGIC, FrameHeader, pack_record
from shadowcap._journal.format.record_decoder import unpack_footer, unpack_index
from shadowcap._journal.read.storage import FileSnapshot, FileView
from shadowcap._journal.ring import RecordRange, RecordSummary

_MAX_FOOTER_BYTES: Final = 4096


class FrameIndex(NamedTuple):
    """The index and footer of a sealed file."""

    frame_headers: list[FrameHeader]  # by frame number, including the index and footer frames
    lost_count: int
    is_last: bool  # no segment follows
    bodies: list[bytes] | None = None  # by frame number; set if the entire file has been validated


def read_index(view: FileView, version: int, session: int) -> FrameIndex | None:
    """Return the index, or None unless the file ends with a valid index and footer that are consistent."""
    try:
        return _read_preloaded_index(view.preloaded, version, session) or _read_index_from_footer(
            view, session
        )
    except ValueError:
        return None


def _read_preloaded_index(data: bytes, version: int, session: int) -> FrameIndex | None:
    """Validate a small file in one pass, which is faster than locating its frames from the footer."""
    offset = 0
    frame_headers, packed_headers, bodies = list[FrameHeader](), list[bytes](), list[bytes]()
    while offset < len(data):
        frame_header = FrameHeader.unpack(packed_header := data[offset : offset + FRAME_HEADER_BYTES])
        if frame_header is None or frame_header[:3] != (version, session, len(frame_headers)):
            return None
        body = data[offset + FRAME_HEADER_BYTES : (offset := offset + frame_header.size)]
        if not frame_header.matches_body(body):
            return None
        frame_headers.append(frame_header)
        packed_headers.append(packed_header)
        bodies.append(body)
    last_flags = [frame_header.content_flags for frame_header in frame_headers[-2:]]
    if len(frame_headers) < 3 or last_flags != [frames.CONTAINS_INDEX, frames.CONTAINS_FOOTER]:
        return None
    totals = unpack_footer(frame_headers[-1], bodies[-1])
    is_listed = frames.decompress_body(frame_headers[-2], bodies[-2]) == pack_record(
        [frames.INDEX, b"".join(packed_headers[:-2])]
    )
    return (
        _validate_index(frame_headers, totals, bodies)
        if is_listed and totals["index_size"] == frame_headers[-2].size
        else None
    )


def _read_index_from_footer(view: FileView, session: int) -> FrameIndex:
    base = max(view.size - _MAX_FOOTER_BYTES, 0)
    footer_offset = base + view.read(base, _MAX_FOOTER_BYTES).rindex(frames.MAGIC)
    footer_header, body = _read_frame(view, footer_offset, frames.CONTAINS_FOOTER)
    totals = unpack_footer(footer_header, body)
    listed_headers: list[FrameHeader] = []
    index_headers: list[FrameHeader] = []
    offset = footer_offset - totals["index_size"]
    while offset < footer_offset and len(listed_headers) * FRAME_HEADER_BYTES < view.size:
        frame_header, body = _read_frame(view, offset, frames.CONTAINS_INDEX)
        listed_headers += unpack_index(frame_header, body)
        index_headers.append(frame_header)
        offset += frame_header.size
    frame_headers = [*listed_headers, *index_headers, footer_header]
    is_ordered = all(
        (frame_header.session, frame_header.number) == (session, number)
        for number, frame_header in enumerate(frame_headers)
    )
    if not (listed_headers and is_ordered):
        raise ValueError("the index is out of order")
    return _validate_index(frame_headers, totals)


def _validate_index(
    frame_headers: list[FrameHeader], totals: dict[str, int], bodies: list[bytes] | None = None
) -> FrameIndex:
    event_count = sum([frame_header.event_count for frame_header in frame_headers])
    if (len(frame_headers) - 1, event_count) != (totals["frames"], totals["events"]):
        raise ValueError("the index does not match the footer")
    return FrameIndex(frame_headers, totals["lost"], not totals.get("continued"), bodies)


def _read_frame(view: FileView, offset: int, content_flags: int) -> tuple[FrameHeader, bytes]:
    frame_header = view.read_frame_header(offset)
    if (
        frame_header is None
        or frame_header.content_flags != content_flags
        or (body := view.read_frame_body(offset, frame_header)) is None
    ):
        raise ValueError("the frame is damaged")
    return frame_header, body


class LostRange(NamedTuple):
    """Records that are missing or damaged."""

    reason: str
    summary: RecordSummary  # what the records could have contained


class IntegrityScan:
    """The result of scanning a file and its ring.

    Attributes:
        offsets: The file offset of each valid frame, by frame number.
        frame_headers: Every known frame header, including those of damaged frames.
        errors: Corruption that a crash alone would not explain.
        lost_ranges: The records that are missing or damaged.
        unflushed_ranges: The records that are only in the ring.
    """

    def __init__(
        self,
        snapshot: FileSnapshot,
        index: FrameIndex | None,
        *,
        ring_in_memory: bool,
        start: int,
        end: int | None,
    ) -> None:
        """`start` and `end` are a segment's ring positions. If `end` is set, a later segment has the ring."""
        self.offsets: dict[int, int] = {}
        self.frame_headers = dict(enumerate(index.frame_headers)) if index else {}
        self.errors: list[str] = []
        self.lost_ranges: list[LostRange] = []
        self.unflushed_ranges: list[RecordRange] = []
        if index and index.bodies:
            return
        self._snapshot = snapshot
        self._has_index = index is not None
        self._last_number = -1
        with snapshot.open_view() as view:
            has_trailing_bytes = self._scan_frames(view)
        self._end_position = max([start, *(self.frame_headers[number].end for number in self.offsets)])
        if not index and end is None:
            self._read_ring_image(has_trailing_bytes, ring_in_memory)
        elif not index and self._end_position != end:
            self._report_lost_range("the segment is truncated, and its last events may be lost", ANY_RUN)
        self._find_lost_frames()

    def _scan_frames(self, view: FileView) -> bool:
        """Validate every frame. Return whether any bytes follow the last valid one."""
        offset = valid_end = 0
        while found := view.find_frame_header(offset, view.size):
            offset, frame_header = found
            if self._accept_frame(view, offset, frame_header):
                self._report_invalid_bytes(valid_end, offset)
                offset = valid_end = offset + frame_header.size
            else:
                offset += FRAME_HEADER_BYTES  # not the frame's size, since the frame may be truncated
        if self._has_index or not _is_truncated_frame(view, valid_end):
            self._report_invalid_bytes(valid_end, view.size)
        return valid_end < view.size

    def _accept_frame(self, view: FileView, offset: int, frame_header: FrameHeader) -> bool:
        if (frame_header.version, frame_header.session) != (self._snapshot.version, self._snapshot.session):
            return self._reject_frame(f"the frame at byte {offset} is from another journal")
        if not self._has_index:
            self.frame_headers.setdefault(frame_header.number, frame_header)
        if self.frame_headers.get(frame_header.number) != frame_header:
            return self._reject_frame(
                f"the frame at byte {offset} is not this journal's frame {frame_header.number}"
            )
        if frame_header.number in self.offsets:
            return self._reject_frame(f"frame {frame_header.number} is repeated at byte {offset}")
        if view.read_frame_body(offset, frame_header) is None:
            return False
        if frame_header.number < self._last_number:
            self.errors.append(f"frame {frame_header.number} is out of order")
        if frame_header.content_flags & frames.CONTAINS_FOOTER and not self._has_index:
            self.errors.append("the journal does not end with a valid index and footer")
        self.offsets[frame_header.number] = offset
        self._last_number = frame_header.number
        return True

    def _reject_frame(self, error: str) -> bool:
        self.errors.append(error)
        return False

    def _report_invalid_bytes(self, start: int, end: int) -> None:
        if start < end:
            self.errors.append(f"bytes {start} to {end - 1} are damaged or out of place")

    def _read_ring_image(self, has_trailing_bytes: bool, ring_in_memory: bool) -> None:
        image, name = self._snapshot.ring_image, os.path.basename(self._snapshot.ring_path)
        if image is None:
            if has_trailing_bytes:
                self.lost_ranges.append(
                    LostRange("the journal is truncated, and its last events may be lost", ANY_RUN)
                )
            elif not ring_in_memory:
                self.lost_ranges.append(
                    LostRange(f"{name} is missing, with any events that were still in it", ANY_RUN)
                )
            return
        # The ring supersedes everything after the last valid frame.
        last_number = max(self.offsets, default=0)
        self.frame_headers = {
            number: frame_header
            for number, frame_header in self.frame_headers.items()
            if number <= last_number
        }
        self.unflushed_ranges, is_overwritten, is_damaged = ring_file.read_unflushed_records(
            image, self._snapshot.session, self._end_position
        )
        if is_overwritten:
            self._report_lost_range("events between the journal's last frame and its ring are lost", ANY_RUN)
        if is_damaged:
            self._report_lost_range(f"{name} is damaged, and the last events in it are lost", ANY_RUN)

    def _find_lost_frames(self) -> None:
        expected = 0
        for number, frame_header in sorted(self.frame_headers.items()):
            if number > expected:
                subject = (
                    f"frames {expected} to {number - 1} are"
                    if number - expected > 1
                    else f"frame {expected} is"
                )
                self._report_lost_range(f"{subject} missing or damaged", ANY_RUN)
            if number not in self.offsets:
                lost_range = LostRange(
                    f"frame {number} is missing or damaged, with {_describe_frame(frame_header)}",
                    frame_header.summary,
                )
                self.lost_ranges.append(lost_range)
            expected = number + 1

    def _report_lost_range(self, reason: str, summary: RecordSummary) -> None:
        self.errors.append(reason)
        self.lost_ranges.append(LostRange(reason, summary))


def _is_truncated_frame(view: FileView, offset: int) -> bool:
    if view.size - offset < FRAME_HEADER_BYTES:
        return MAGIC.startswith(view.read(offset, len(MAGIC)))
    frame_header = view.read_frame_header(offset)
    return frame_header is not None and offset + frame_header.size > view.size


def _describe_frame(frame_header: FrameHeader) -> str:
    names = {
        frames.CONTAINS_HEADER: "the header",
        frames.CONTAINS_INDEX: "the index",
        frames.CONTAINS_CATALOG: "the catalog",
        frames.CONTAINS_FOOTER: "the footer",
        frames.CONTAINS_LOST_RANGE: "the record of an earlier loss",
        frames.CONTAINS_CHUNKS: "part of a large payload",
    }
    parts = (
        [f"{frame_header.event_count} event{'s' * (frame_header.event_count > 1)}"]
        if frame_header.event_count
        else []
    )
    return (
        " and ".join(parts + [name for bit, name in names.items() if frame_header.content_flags & bit])
        or "no events"
    )
