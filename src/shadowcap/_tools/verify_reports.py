"""Writes a `Verification` as JSON Lines or JUnit XML."""

import json
from collections.abc import Iterator
from typing import IO
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._tools.verify import Verification


def write_json_lines(verification: Verification, file: IO[bytes]) -> None:
    """Write one "run" line per result, then a "summary" line."""
    file.writelines(f"{json.dumps(line)}\n".encode() for line in _build_json_lines(verification))


def _build_json_lines(verification: Verification) -> Iterator[dict[str, object]]:
    for result in verification.results:
        yield {
            "type": "run",
            "run": result.run,
            "name": result.name,
            "verdict": result.verdict,
            "cause": result.cause,
            "message": result.message,
            "seconds": round(result.seconds, 6),
            "fidelity": result.fidelity and result.fidelity.to_dict(),
        }
    yield verification.summary()


def write_junit(verification: Verification, file: IO[bytes]) -> None:
    """Write one test case per run. Incomplete runs are errors, since CI treats skipped tests as passing."""
    results, problems, counts = verification.results, verification.problems, verification.counts
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="shadowcap verify",
        tests=str(len(results) + len(problems)),
        failures=str(counts["failed"]),
        errors=str(counts["incomplete"] + len(problems)),
        skipped="0",
        time=f"{sum(result.seconds for result in results):.3f}",
    )
    for result in results:
        names = {"classname": escape_unprintable(result.name), "name": result.run}
        case = SubElement(suite, "testcase", names, time=f"{result.seconds:.6f}")
        if result.verdict != "passed":
            tag = "failure" if result.verdict == "failed" else "error"
            lines = map(escape_unprintable, result.message.split("\n"))
            SubElement(case, tag, message=escape_unprintable(result.cause)).text = "\n".join(lines)
    for number, problem in enumerate(problems, 1):
        case = SubElement(suite, "testcase", classname="evidence", name=f"problem {number}")
        SubElement(case, "error", message=escape_unprintable(problem))
    indent(root)
    ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
