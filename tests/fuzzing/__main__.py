"""`python -m tests.fuzzing value|file|records [libFuzzer options]`, after `pip install atheris`."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shadowcap"]):
    from tests.fuzzing.targets import TARGETS, create_seeds

target, directory = TARGETS[sys.argv[1]], Path(tempfile.mkdtemp())
(corpus := directory / "corpus").mkdir()
for number, seed in enumerate(create_seeds(target, directory)):
    (corpus / str(number)).write_bytes(seed)
limits = ["-rss_limit_mb=1024", "-malloc_limit_mb=256", "-timeout=20", "-max_len=8192", "-max_total_time=300"]
atheris.Setup([sys.argv[0], str(corpus), *limits, *sys.argv[2:]], lambda data: target(data, directory))
atheris.Fuzz()
