"""The default, human-readable format of `dump`: one line per event."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import starmap
from typing import Final

from shadowcap._cli.jsonl import get_flag_names, get_kind_name
from shadowcap._cli.output import create_colorizer, escape_for_stdout
from shadowcap._codec.formatting import format_packed
from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS,
    FLAGS_MASK,
    RESULT,
    TARGET,
    Event,
    EventContext,
    OperationInfo,
    PayloadField,
)
from shadowcap._journal.format.record_decoder import unpack_scalar
from shadowcap._journal.reader import Journal
from shadowcap._tools.call_view import CallView

_VALUE_WIDTH: Final = 120
_UNLISTED_FLAGS: Final = events.RAISED | events.SUSPENDED | events.AWAITED | events.READ_ONLY | events.ORDERED
_TEMPLATES: Final = {
    events.CALL: "{name} {arguments} {outcome}",
    events.ENTRY: "{name} {arguments} started run {child_run}",
    events.RUN_START: "run {run} began: {name} {arguments}",
    events.RUN_END: "run {run} ended {outcome}",
    events.TIMER_SET: "timer {arguments} of {name} set for {result} s",
    events.TIMER_FIRED: "timer {arguments} of {name} fired",
    events.ENTROPY: "{name} read by {arguments} {outcome}",
    events.INPUT_STREAM: "{name} fed {arguments} {outcome}",
    events.STREAM_DROPPED: "{name} dropped unfinished",
    events.UNRECORDED_IO: "not through a port: {result} at {arguments}",
    events.LOSS: "lost {arguments}: {result}",
    events.ENDPOINT: "{name} {arguments}",
    events.SPAWN: "spawned",
    events.DEPENDENCY: "waited for {arguments}",
    events.BODY: "{name} body {outcome}",
}
_STYLES: Final = {
    events.RUN_START: "bold",
    events.RUN_END: "bold",
    events.UNRECORDED_IO: "yellow",
    events.LOSS: "red",
}


class TimelineFormatter:
    """Formats one session, with long values truncated."""

    def __init__(self, journal: Journal) -> None:
        # an ordered set
        self.read_errors: dict[str, None] = {}
        self._journal = journal
        self._colorize = create_colorizer()

    def format_header(self) -> str:
        journal = self._journal
        details = [f"session {journal.session}"]
        if started := journal.reader.header.get("started"):
            details.append(f"began {datetime.fromtimestamp(started // 10**9, UTC):%Y-%m-%d %H:%M:%S} UTC")
        details += [f"{name} {version}" for name, version in journal.artifacts.items()]
        columns = f"{'#':>6} {'start (s)':>11} {'took':>9}  where  event"
        return f"{escape_for_stdout(', '.join(details))}\n{self._colorize(columns, 'dim')}\n"

    def format_events(self, indexed_events: Iterator[tuple[int, Event]]) -> Iterator[str]:
        return starmap(self.format_event, indexed_events)

    def format_event(self, event_index: int, event: Event) -> str:
        view = CallView(self._journal, event)
        timing = (
            f"{event_index:>6} {view.start_offset_ns / 1e9:>11.6f} {_format_duration(view.duration_ns):>9}"
        )
        style = "red" if view.flags & (events.RAISED | events.FAILED) else _STYLES.get(view.kind, "none")
        context = self._colorize(_format_context(view.run_number, view.event_context), "cyan")
        description = self._colorize(self._describe_event(view), style)
        return f"{self._colorize(timing, 'dim')}  {context}  {description}\n"

    def format_footer(self, problems: list[str]) -> str:
        return ""

    def _describe_event(self, view: CallView) -> str:
        event, format_run_id = view.event, self._journal.format_run_id
        result = self._format_field(event[RESULT])
        template = _TEMPLATES.get(view.kind) or f"{get_kind_name(view.kind)} {_TEMPLATES[events.CALL]}"
        child_run_number = unpack_scalar(event[RESULT], int) if view.kind == events.ENTRY else None
        text = template.format(
            name=_format_name(view.operation_info, self._format_field(event[TARGET])),
            arguments=self._format_field(event[ARGUMENTS]),
            result=result,
            outcome=f"raised {result}" if view.flags & events.RAISED else f"-> {result}",
            run=format_run_id(view.run_number),
            child_run="" if child_run_number is None else format_run_id(child_run_number),
        )
        flag_labels = get_flag_names(view.flags & FLAGS_MASK & ~_UNLISTED_FLAGS)
        return f"{text}  ({', '.join(flag_labels).replace('_', ' ')})" if flag_labels else text

    def _format_field(self, field: PayloadField) -> str:
        try:
            return format_packed(self._journal.read_payload(field), _VALUE_WIDTH) if field else ""
        except JournalError as error:
            self.read_errors[str(error)] = None
            return "<unreadable>"


def _format_name(operation_info: OperationInfo, target: str) -> str:
    resource = f"{operation_info.resource}[{target}]" if target else operation_info.resource
    name = ".".join(filter(None, (resource, operation_info.operation)))
    return name if operation_info.style == "call" else f"{operation_info.style} {name}"


def _format_context(run: int, event_context: EventContext) -> str:
    parts = [
        f"run {run}" if run else "",
        event_context.path,
        f"in {event_context.scope}" if event_context.scope else "",
        f"attempt {event_context.attempt}" if event_context.attempt else "",
    ]
    return " ".join(filter(None, parts))


def _format_duration(nanoseconds: int) -> str:
    if nanoseconds < 10**6:
        return f"{nanoseconds / 1e3:.1f} us"
    return f"{nanoseconds / 1e6:.1f} ms" if nanoseconds < 10**9 else f"{nanoseconds / 1e9:.2f} s"
