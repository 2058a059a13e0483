"""Three builds in one file: the name of the directory that it is copied to selects one."""

import os
import secrets
from pathlib import Path

import shadowcap

BUILD = Path(__file__).parent.name
CHANGED = BUILD == "changed"


@shadowcap.port(resource="ledger")
class Ledger:
    def post(self, cents, trace):
        return cents + 1

    def read(self, account, trace=None):
        return 10


ledger = Ledger()


@shadowcap.entry
def steady():
    return {"balance": ledger.read("a"), "token": secrets.token_hex(16)}


@shadowcap.entry
def noisy():
    return [ledger.post(1, os.getpid()), ledger.read("a", os.getpid()), {"worker": os.getpid()}]


@shadowcap.entry
def other_result():
    return {"worker": os.getpid(), "cents": 5 + CHANGED, "password": f"hunter{CHANGED:d}"}


@shadowcap.entry
def other_call():
    return ledger.post(2 + CHANGED, os.getpid())


@shadowcap.entry
def other_trace():
    return ledger.post(3, "new" if CHANGED else "old")


@shadowcap.entry
def dropped_trace():
    return ledger.post(4, None if CHANGED else os.getpid())


@shadowcap.entry
def dropped_call():
    return CHANGED or ledger.read("b") > 0


@shadowcap.entry
def dropped_noise():
    return {} if CHANGED else {"worker": os.getpid()}


@shadowcap.entry
def shuffled(changes):
    items = sorted(range(50), key=lambda item: hash((os.getpid(), item)))
    ledger.read(items)
    return {"items": [item + (changes and CHANGED) for item in items]}, "end"


@shadowcap.entry
def small_sets():
    return {str(number): list({f"a{number}", f"b{number}"}) for number in range(60)}


@shadowcap.entry
def reordered():
    return sorted("ab", reverse=CHANGED)


@shadowcap.entry
def crashing():
    if CHANGED:
        os._exit(7)


@shadowcap.entry
def all_noise():
    return f"worker {os.getpid()}"


@shadowcap.entry
def not_data():
    return {"lock": object()}


@shadowcap.entry
def changed_since_recording():
    return ledger.read("then" if BUILD == "shadow" else "now")


@shadowcap.entry(ignore=["return.build"])
def own_rule(cents):
    return {"build": BUILD, "cents": cents * (1 + CHANGED)}


@shadowcap.entry
def broken_in_both():
    if BUILD != "shadow":
        raise FileNotFoundError("page.html")


@shadowcap.entry
def always_refusing():
    raise PermissionError
