"""Record a program's calls to its services, and replay them strictly."""

from typing import TYPE_CHECKING

from shadowcap._errors import (
    AmbiguousCall,
    IncompleteCapture,
    JournalError,
    LiveCallBlocked,
    MissingCall,
    OutcomeChanged,
    OutOfOrder,
    ReplayAborted,
    ReplayError,
    ShadowcapError,
    UnusedCalls,
)
from shadowcap._lazy import create_lazy_getattr

# Lazy, so that declaring ports does not import the engines, and reading journals does not import the ports.
_LAZY_EXPORTS = {
    "register_codec": "_codec.registry",
    "Policy": "_config",
    "Profile": "_config",
    "Rule": "_config",
    "Dimension": "_fidelity",
    "Fidelity": "_fidelity",
    "Status": "_fidelity",
    "Call": "_journal.read.models",
    "Run": "_journal.read.models",
    "Journal": "_journal.reader",
    "open_journal": "_journal.reader",
    "port": "_ports.api",
    "stand_in": "_ports.api",
    "unwrap": "_ports.api",
    "wrap": "_ports.api",
    "entry": "_ports.entry",
    "operation": "_ports.operation_spec",
    "attempt": "_runtime.scopes",
    "bypass": "_runtime.scopes",
    "scope": "_runtime.scopes",
    "Capture": "_session.capture",
    "capture": "_session.capture",
    "Recording": "_session.record",
    "record": "_session.record",
    "Replay": "_session.replay",
    "replay": "_session.replay",
    "Verification": "_tools.verify",
    "verify": "_tools.verify",
}

if TYPE_CHECKING:
    from shadowcap._codec.registry import register_codec
    from shadowcap._config import Policy, Profile, Rule
    from shadowcap._fidelity import Dimension, Fidelity, Status
    from shadowcap._journal.read.models import Call, Run
    from shadowcap._journal.reader import Journal, open_journal
    from shadowcap._ports.api import port, stand_in, unwrap, wrap
    from shadowcap._ports.entry import entry
    from shadowcap._ports.operation_spec import operation
    from shadowcap._runtime.scopes import attempt, bypass, scope
    from shadowcap._session.capture import Capture, capture
    from shadowcap._session.record import Recording, record
    from shadowcap._session.replay import Replay, replay
    from shadowcap._tools.verify import Verification, verify
else:
    __getattr__ = create_lazy_getattr(__name__, _LAZY_EXPORTS)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AmbiguousCall",
    "Call",
    "Capture",
    "Dimension",
    "Fidelity",
    "IncompleteCapture",
    "Journal",
    "JournalError",
    "LiveCallBlocked",
    "MissingCall",
    "OutOfOrder",
    "OutcomeChanged",
    "Policy",
    "Profile",
    "Recording",
    "Replay",
    "ReplayAborted",
    "ReplayError",
    "Rule",
    "Run",
    "ShadowcapError",
    "Status",
    "UnusedCalls",
    "Verification",
    "attempt",
    "bypass",
    "capture",
    "entry",
    "open_journal",
    "operation",
    "port",
    "record",
    "register_codec",
    "replay",
    "scope",
    "stand_in",
    "unwrap",
    "verify",
    "wrap",
]
