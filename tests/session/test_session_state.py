"""`Engine.session_state` holds one value per factory and session."""

import shadowcap
from shadowcap._runtime.context import get_context


class AdapterState:
    def __init__(self, engine):
        self.engine = engine


def test_a_value_is_created_on_first_use_and_once_per_session(tmp_path):
    for name in "first.scap", "second.scap":
        with shadowcap.record(tmp_path / name):
            engine = get_context().engine
            assert engine.session_state.get(AdapterState) is None
            state = engine.session_state[AdapterState]
            assert state.engine is engine
            assert engine.session_state[AdapterState] is engine.session_state.get(AdapterState) is state
