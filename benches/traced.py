"""The service in examples/orders with an OpenTelemetry span around each call that a capture records.

The spans are batched and dropped, which is less work than the instrumentation packages and an exporter do.
"""

from functools import wraps


def create_app():
    import httpx
    import psycopg
    import redis.asyncio
    from opentelemetry.propagate import extract, inject
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import SpanKind
    from orders import app

    from benches.recorders import NullSpanExporter

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(NullSpanExporter()))
    span = provider.get_tracer("orders").start_as_current_span

    def add_tracing(owner, name, describe):
        original = getattr(owner, name)

        @wraps(original)
        async def call_with_span(self, *args, **kwargs):
            with span(name, kind=SpanKind.CLIENT) as current_span:
                current_span.set_attributes(describe(*args[:1]))
                return await original(self, *args, **kwargs)

        setattr(owner, name, call_with_span)

    def describe_request(request):
        inject(request.headers)
        return {"http.request.method": request.method, "url.full": str(request.url)}

    database = {"db.system.name": "postgresql", "db.namespace": "orders"}
    add_tracing(psycopg.AsyncCursor, "execute", lambda query: database | {"db.query.text": query})
    add_tracing(psycopg.AsyncConnection, "commit", lambda: database)
    add_tracing(
        redis.asyncio.Redis,
        "execute_command",
        lambda name: {"db.system.name": "redis", "db.operation.name": name},
    )
    add_tracing(httpx.AsyncHTTPTransport, "handle_async_request", describe_request)

    async def serve_with_span(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        context = extract({name.decode(): value.decode() for name, value in scope["headers"]})
        attributes = {"http.request.method": scope["method"], "url.path": scope["path"]}
        with span(scope["method"], context, SpanKind.SERVER, attributes):
            await app(scope, receive, send)

    return serve_with_span
