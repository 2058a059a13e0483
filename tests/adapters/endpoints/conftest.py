from tests.adapters.grpc.conftest import stoppable_server as stoppable_server
