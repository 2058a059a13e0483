"""In-process ports whose results differ each time, so that a live call on replay is detected."""

import itertools

import shadowcap


class Store:
    def __init__(self):
        self.serial = itertools.count(1)
        self.calls = 0

    def _create_result(self, *arguments):
        self.calls += 1
        return [*arguments, next(self.serial)]

    def put(self, key, value=None, *, ttl=60):
        return self._create_result(key)

    @shadowcap.operation(read_only=True)
    def get(self, key):
        return self._create_result(key)

    def poll(self):
        return self._create_result()

    @shadowcap.operation(reusable=True)
    def ping(self):
        return self._create_result()

    def rows(self, total):
        yield from (self._create_result(index) for index in range(total))

    def fail(self, message="no"):
        raise KeyError(message)


def create_store():
    return shadowcap.wrap(Store(), resource="store")


def read_journal_bytes(path):
    import zstandard

    with open(path, "rb") as file:
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True).read()
