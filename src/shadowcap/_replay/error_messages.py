"""Formats replay errors: a summary, the call site, the relevant recorded call, and hints for a fix."""

import re
from collections.abc import Iterable, Sequence

from shadowcap._codec.comparison import Difference
from shadowcap._codec.formatting import escape_unprintable, format_packed
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    ENTRY,
    EVENT_CONTEXT,
    KIND,
    OPERATION_INFO,
    TIMER_FIRED,
)
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.keys import LiveCall
from shadowcap._replay.state import ReplayEvent, Waiter
from shadowcap._runtime.call_site import get_call_site
from shadowcap._runtime.operation import Operation

# Ignoring one of these arguments or outcome fields entirely would hide real changes, so no hint suggests it.
_CONTENT_FIELDS = frozenset(
    {"body", "error", "result", "sql", "values", "return", "return.body", "return.status"}
)
_MAX_ROWS = 8
_INNER_INDEX_PATTERN = re.compile(r"\[\d+\](?!$)")


def format_times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def format_message(summary: str, *lines: str | Iterable[str]) -> str:
    """Join the non-empty lines. Recorded text is untrusted, so control characters are escaped."""
    flat = [line for part in lines for line in ([part] if isinstance(part, str) else part) if line]
    return "\n  ".join(map(escape_unprintable, [summary, *flat]))


def format_diff_rows(mismatches: Sequence[Difference]) -> list[str]:
    shown = mismatches[:_MAX_ROWS]
    width = max((len(difference.path) for difference in shown), default=0)
    rows = [
        f"  {difference.path or 'value':<{width}}   recorded {difference.recorded}   now {difference.now}"
        for difference in shown
    ]
    return rows + format_omitted_count(len(mismatches) - len(shown))


def format_omitted_count(count: int) -> list[str]:
    return [f"  and {count} more"] if count > 0 else []


def can_suggest_ignore(paths: Iterable[str]) -> bool:
    """Return whether a hint may suggest ignoring the field `paths`."""
    return _CONTENT_FIELDS.isdisjoint(paths)


def format_ignore_list(paths: Iterable[str]) -> str:
    """Format `paths` as a Python list for `ignore=`, with inner indexes replaced by `[*]`.

    A final index stays, since `values[*]` would ignore every bound value of a statement.
    """
    patterns = dict.fromkeys(_INNER_INDEX_PATTERN.sub("[*]", path) for path in paths if path)
    return (
        "["
        + ", ".join(f'"{path}"' if '"' not in path else repr(path) for path in list(patterns)[:_MAX_ROWS])
        + "]"
    )


class ErrorMessages:
    """Builds the error messages of one replay. The session and the pytest plugin customize the hints."""

    def __init__(self, event_index: EventIndex) -> None:
        self._event_index = event_index
        self.path = event_index.journal.path
        self.record_command = f"shadowcap.record({self.path!r}, overwrite=True)"
        if event_index.journal.is_capture:
            self.record_command = "capture the new build"
        self.setting_template: str | None = None  # replaces the template "Profile({})"
        self.session_variable = "replay"  # the name of the replay object in hints

    def format_setting(self, text: str) -> str:
        return (self.setting_template or "Profile({})").format(text)

    def describe_event(self, event: ReplayEvent) -> str:
        """Describe a recorded event in one line."""
        operation_info = parse_operation_info(event[OPERATION_INFO])
        if event[KIND] == TIMER_FIRED:
            return f"the timer in {operation_info.operation}"
        arguments = (
            format_packed(self._event_index.read_payload(event, ARGUMENTS), 80)
            if event[KIND] in (CALL, ENTRY)
            else ""
        )
        return f"{operation_info.resource}.{operation_info.operation}" + (
            "" if arguments in ("", "{}") else f" {arguments}"
        )

    @staticmethod
    def get_operation_name(event: ReplayEvent) -> str:
        return ".".join(parse_operation_info(event[OPERATION_INFO])[:2])

    def describe_event_with_branch(self, event: ReplayEvent) -> str:
        return f"{self.describe_event(event)}, in branch {event[EVENT_CONTEXT].path}"

    def format_call_site(self, live_call: LiveCall | None = None) -> str:
        scope_suffix = (
            f", in scope {live_call.context.scope}" if live_call and live_call.context.scope else ""
        )
        return f"called at  {get_call_site()}{scope_suffix}"

    def format_record_hint(self) -> str:
        return f"If the change is intended, record again: {self.record_command}"

    def describe_ambiguous_call(self, live_call: LiveCall, reason: str) -> str:
        path = live_call.context.branch.path
        return format_message(
            f"{live_call.operation} has several recorded results that could belong to {path}",
            self.format_call_site(live_call),
            f"because    {reason}",
            self.format_branch_name_hint(),
        )

    @staticmethod
    def format_branch_name_hint() -> str:
        return 'Give each branch a name, and record again: with shadowcap.scope(f"job {job_id}"): ...'

    def describe_blocked_io(self, kind: str, effect: str, target: str, is_context_lost: bool) -> str:
        if is_context_lost:
            cause = "Several sessions are open, and this thread is in none: start it inside the block."
        elif kind == "file":
            cause = "Write to a path from tempfile, or make the code that writes a port and record again."
        else:
            cause = "Make the client a port with shadowcap.wrap(...), and record again."
        return format_message(
            f"{effect} would be live, which the replay of {self.path} forbids",
            self.format_call_site(),
            cause,
            f"If it is intended: allow=[{target!r}], or with shadowcap.bypass(): ...",
        )

    def describe_early_call(
        self, operation: Operation, event: ReplayEvent, blocker: ReplayEvent | None
    ) -> str:
        assert blocker is not None
        return format_message(
            f"{operation} came before a call that it followed in the recording",
            self.format_call_site(),
            f"now        {self.describe_event(event)}",
            f"expected   {self.describe_event(blocker)}",
            self.format_record_hint(),
            "If both calls are reads, declare that:   @operation(read_only=True)",
            f"If the expected call was removed on purpose: {self.format_skip_call(blocker)}",
        )

    def describe_broken_dependency(self, event: ReplayEvent, earlier: ReplayEvent) -> str:
        return format_message(
            f"{self.get_operation_name(event)} came before a call that it waited for in the recording",
            self.format_call_site(),
            f"now        {self.describe_event_with_branch(event)}",
            f"expected   {self.describe_event_with_branch(earlier)}",
            self.format_record_hint(),
        )

    def describe_late_call(self, event: ReplayEvent, waiting_event: ReplayEvent) -> str:
        return format_message(
            f"{self.get_operation_name(event)} came only after a call that it preceded in the recording",
            self.format_call_site(),
            f"waiting    {self.describe_event_with_branch(waiting_event)}",
            f"expected   {self.describe_event_with_branch(event)}",
            self.format_record_hint(),
        )

    def describe_stall(self, waiter: Waiter, blocker: ReplayEvent | None, stall_timeout: float) -> str:
        if waiter.awaits_cancellation and (blocker is None or blocker is waiter.event):
            summary, cause = "was cancelled in the recording, and nothing cancels it now", ""
        else:
            summary = "is waiting for an earlier call that is not made"
            cause = f"expected   {self.describe_event_with_branch(blocker)}" if blocker else ""
        return format_message(
            f"{self.describe_event(waiter.event)} {summary}",
            f"waiting    {self.describe_event_with_branch(waiter.event)}",
            cause,
            self.format_record_hint(),
            f"If the program is only slow, wait longer than {stall_timeout:g} s: "
            + self.format_setting(f"stall_limit={stall_timeout * 4:g}"),
        )

    def describe_early_cancellation(self, event: ReplayEvent) -> str:
        return format_message(
            f"{self.describe_event(event)} was cancelled, but finished in the recording",
            self.format_record_hint(),
        )

    def describe_unused_calls(self, events: Sequence[ReplayEvent]) -> str:
        count = f"{len(events)} recorded call{' was' if len(events) == 1 else 's were'}"
        return format_message(
            f"{count} not made",
            [f"  {self.describe_event_with_branch(event)}" for event in events[:_MAX_ROWS]],
            format_omitted_count(len(events) - _MAX_ROWS),
            self.format_record_hint(),
            f"To skip a call in this test:             {self.format_skip_call(events[0])}"
            if events[0][KIND] == CALL
            else "",
        )

    def describe_stream_mismatch(
        self, operation: Operation, chunk_number: int, mismatches: Sequence[Difference]
    ) -> str:
        return format_message(
            f"{operation} was not recorded with this stream: chunk {chunk_number} differs",
            self.format_call_site(),
            format_diff_rows(mismatches),
            self.format_record_hint(),
        )

    def describe_opaque_result(self, operation: Operation, paths: Sequence[tuple[str, str]]) -> str:
        return format_message(
            f"the result of {operation} was not captured",
            self.format_call_site(),
            [f"  {path or 'result'}   {description}" for path, description in paths[:_MAX_ROWS]],
            "Register the type with register_codec, and record again; ignore= applies only to arguments.",
        )

    def describe_changed_outcome(
        self, operation: Operation, mismatches: Sequence[Difference], is_opaque: bool
    ) -> str:
        paths = [difference.path for difference in mismatches]
        ignore_rule = operation.format_outcome_ignore_hint(format_ignore_list(paths))
        ignore_hint = f"If the field is noise, ignore it:        {ignore_rule}"
        return format_message(
            f"the outcome of {operation.name} "
            + ("was not captured" if is_opaque else "is not the recorded one"),
            format_diff_rows(mismatches),
            "Register the type with register_codec, and record again."
            if is_opaque
            else self.format_record_hint(),
            [ignore_hint] if can_suggest_ignore(paths) else [],
            "To check the outcome in the test:        " + self.format_setting('outcome="assert"'),
        )

    def format_skip_call(self, event: ReplayEvent) -> str:
        operation_info = parse_operation_info(event[OPERATION_INFO])
        return f"{self.session_variable}.skip({operation_info.resource!r}, {operation_info.operation!r})"
