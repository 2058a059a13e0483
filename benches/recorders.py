"""Each tool, with its default settings, from opening its file to closing it."""

import os
import types

import cassette_fn
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from playback.tape_cassettes.file_based.file_based_tape_cassette import FileBasedTapeCassette
from playback.tape_recorder import TapeRecorder

import shadowcap
from benches.workloads import Inventory

JOURNAL = "bench.scap"
inventory = shadowcap.wrap(Inventory(), resource="inventory")


def record_workload(workload):
    with shadowcap.record(JOURNAL, overwrite=True):
        workload(inventory)


def replay_workload(workload):
    with shadowcap.replay(JOURNAL):
        workload(inventory)


def run_with_cassette_fn(mode, workload):
    tape, raw = cassette_fn.tape(dir=".", name="bench", mode=mode), Inventory()
    methods = {name: tape.wrap(getattr(raw, name)) for name in vars(Inventory) if not name.startswith("_")}
    workload(types.SimpleNamespace(**methods))
    tape.save()


class NullSpanExporter(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def run_with_spans(workload):
    provider, raw = TracerProvider(), Inventory()
    provider.add_span_processor(BatchSpanProcessor(NullSpanExporter()))
    tracer = provider.get_tracer("bench")

    def get(key):
        with tracer.start_as_current_span("inventory.get", attributes={"key": key}):
            return raw.get(key)

    workload(types.SimpleNamespace(get=get))
    provider.shutdown()


def measure_playback_bytes(workload):
    recorder = TapeRecorder(FileBasedTapeCassette("playback"))
    recorder.enable_recording()

    class Operation(Inventory):
        get = recorder.intercept_input("inventory.get")(Inventory.get)

        @recorder.operation()
        def execute(self):
            workload(self)

    Operation().execute()
    return sum(entry.stat().st_size for entry in os.scandir("playback"))
