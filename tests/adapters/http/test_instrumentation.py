"""Sentry and OpenTelemetry see each HTTP request once, whether they start before a session or inside it."""

import json

import pytest

SOURCE = """
    import asyncio, contextlib, json, sys, urllib.request
    from importlib import import_module
    import aiohttp, httpx, requests, sentry_sdk, shadowcap, urllib3
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from sentry_sdk.integrations import aiohttp as sentry_aiohttp, httpx as sentry_httpx, stdlib

    mode, order, url = sys.argv[1:]
    exporter, breadcrumbs = InMemorySpanExporter(), []
    INSTRUMENTORS = {
        "aiohttp_client": "AioHttpClient", "httpx": "HTTPXClient", "requests": "Requests",
        "urllib": "URLLib", "urllib3": "URLLib3",
    }

    def instrument():
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        for module, name in INSTRUMENTORS.items():
            cls = getattr(import_module(f"opentelemetry.instrumentation.{module}"), f"{name}Instrumentor")
            cls().instrument(tracer_provider=provider, skip_dep_check=True)
        sentry_sdk.init(  # with no DSN, it sends nothing
            dsn="", release="1", traces_sample_rate=1, default_integrations=False,
            integrations=[
                stdlib.StdlibIntegration(), sentry_httpx.HttpxIntegration(),
                sentry_aiohttp.AioHttpIntegration(),
            ],
            before_breadcrumb=lambda crumb, _: breadcrumbs.append(crumb["type"]),
        )

    async def fetch_async():
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            first = (await client.get(url)).text
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return [first, await response.text()]

    if order == "before":
        instrument()
    session = contextlib.nullcontext() if mode == "none" else getattr(shadowcap, mode)("run.scap")
    with session:
        if order == "inside":
            instrument()
        bodies = [
            urllib.request.urlopen(url).read().decode(),
            requests.get(url).text,
            urllib3.PoolManager().request("GET", url).data.decode(),
            httpx.get(url, verify=False, trust_env=False).text,
            *asyncio.run(fetch_async()),
        ]
    spans = [[span.instrumentation_scope.name, span.status.is_ok] for span in exporter.get_finished_spans()]
    print(json.dumps({"bodies": bodies, "spans": spans, "breadcrumb_count": breadcrumbs.count("http")}))
"""


@pytest.mark.parametrize("order", ["before", "inside"])
def test_instrumentation_sees_the_same_requests_live_recorded_and_replayed(order, servers, run_python):
    pytest.importorskip("opentelemetry.instrumentation.httpx")

    def run(mode, order):
        return json.loads(run_python(SOURCE, mode, order, f"{servers.raw}/ticket", no_proxy="*").stdout)

    unrecorded, recorded = run("none", order), run("record", order)
    assert (len(unrecorded["spans"]), unrecorded["breadcrumb_count"]) == (6, 6)
    assert recorded | {"bodies": []} == unrecorded | {"bodies": []}
    with servers.pause():
        assert run("replay", order) == recorded
