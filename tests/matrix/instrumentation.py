"""Starts Sentry and every installed OpenTelemetry instrumentation, and collects what they report."""

import contextlib
from importlib.metadata import entry_points

import sentry_sdk


class Telemetry:
    def __init__(self):
        self._exporter = None
        self._breadcrumbs = []

    def start(self):
        """With no DSN, Sentry installs its integrations and sends nothing."""
        sentry_sdk.init(release="1", traces_sample_rate=1.0, before_breadcrumb=self._add_breadcrumb)
        if instrumentors := entry_points(group="opentelemetry_instrumentor"):
            from opentelemetry import trace
            from opentelemetry.sdk.trace import TracerProvider, export
            from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

            provider, self._exporter = TracerProvider(), InMemorySpanExporter()
            provider.add_span_processor(export.SimpleSpanProcessor(self._exporter))
            trace.set_tracer_provider(provider)
            for instrumentor in sorted(instrumentors, key=lambda entry: entry.name):
                instrumentor.load()().instrument(skip_dep_check=True)

    def _add_breadcrumb(self, breadcrumb, hint):
        self._breadcrumbs.append(f"breadcrumb {breadcrumb.get('category')} {breadcrumb.get('message')}")
        return breadcrumb

    @contextlib.contextmanager
    def collect(self):
        """Yield a list, which holds the block's breadcrumbs and spans once it has ended."""
        reported = []
        self._breadcrumbs.clear()
        if self._exporter:
            self._exporter.clear()
        yield reported
        spans = self._exporter.get_finished_spans() if self._exporter else ()
        reported += sorted([*self._breadcrumbs, *(f"span {span.name}" for span in spans)])
