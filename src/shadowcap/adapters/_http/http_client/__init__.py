"""The http.client adapter, which also covers urllib.request, urllib3, requests and botocore."""

from functools import cache, partial
from types import ModuleType

from shadowcap.adapters import Hook, hook_library
from shadowcap.adapters._http.http_client import connection, exchange


@cache
def create_hooks() -> list[Hook]:
    create_hook = partial(hook_library, connection.ADAPTER_NAME)
    return [
        create_hook("http.client", _create_library_hooks, doors=["HTTPConnection.putrequest"]),
        create_hook(
            "urllib3.connectionpool",
            connection.create_pool_hooks,
            doors=["HTTPConnectionPool.urlopen"],
            versions=("1.26", "3"),
        ),
        create_hook(
            "botocore.awsrequest",
            exchange.create_botocore_hooks,
            doors=["AWSRequest.prepare"],
            versions=("1.23", "2"),
        ),
    ]


def _create_library_hooks(library: ModuleType) -> list[Hook]:
    return [*connection.create_connection_hooks(library), *exchange.create_exchange_hooks(library)]
