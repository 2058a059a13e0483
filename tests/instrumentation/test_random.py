import base64
import inspect
import io
import os
import random
import secrets
import string
import threading
import uuid
from random import randint, shuffle
from uuid import uuid4

import pytest
import zstandard

import shadowcap

unseeded_generator = random.Random()


def shuffle_range(size):
    items = list(range(size))
    shuffle(items)
    return items


DRAWS = {
    "random": lambda: random.random(),
    "randint": lambda: randint(1, 10**30),
    "gauss": lambda: random.normalvariate(0, 1),
    "randbytes": lambda: random.randbytes(20),
    "small shuffle": lambda: shuffle_range(20),
    "large shuffle": lambda: shuffle_range(2000),
    "sample": lambda: random.sample(range(10**12), 100),
    "choices": lambda: random.choices("abcdef", k=100),
    "weighted": lambda: random.choices("abc", [1, 2, 3], k=100),
    "private": lambda: unseeded_generator.random(),
    "fresh": lambda: random.Random().random(),
    "uuid4": lambda: (uuid.uuid4(), uuid4().version),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_is_replayed(path, draw):
    with shadowcap.record(path):
        live = draw()
    with shadowcap.replay(path) as replay:
        assert draw() == live
    assert draw() != live
    assert replay.fidelity.entropy.status == "exact"


def test_draws_are_replayed_in_a_new_process(run_python):
    source = """
        import random, sys, uuid, shadowcap

        with getattr(shadowcap, sys.argv[1])("run.scap"):
            print(uuid.uuid4(), random.random(), random.sample(range(1000), 50))
    """
    assert run_python(source, "record").stdout == run_python(source, "replay").stdout


def draw_with_seed(generator):
    generator.seed(1)
    items = list(range(100))
    generator.shuffle(items)
    picks = generator.sample(items, 40), generator.choices(items, k=40), generator.sample("abc", k=2)
    return items, picks, generator.random(), generator.randrange(1000)


@pytest.mark.parametrize("generator", [random, random.Random()], ids=["shared", "private"])
def test_recording_leaves_seeded_numbers_as_they_are(path, generator):
    unpatched = draw_with_seed(generator)
    with shadowcap.record(path):
        assert draw_with_seed(generator) == unpatched
    generator.seed()


def test_a_generator_that_the_run_seeds_is_not_recorded(path):
    with shadowcap.record(path):
        live = draw_with_seed(random.Random())
    with shadowcap.replay(path) as replay:
        assert draw_with_seed(random.Random()) == live
    assert replay.fidelity.entropy.count == 0


def test_a_seeded_generator_is_recorded_once_another_branch_shares_it(path):
    def work(seed):
        generator, drawn = random.Random(seed), []
        thread = threading.Thread(target=lambda: drawn.append(generator.random()))
        thread.start()
        thread.join()
        return drawn

    with shadowcap.record(path):
        live = work(1)
    with shadowcap.replay(path):
        assert work(2) == live


def test_a_large_shuffle_is_one_read(path):
    with shadowcap.record(path):
        live = shuffle_range(100_000)
    with shadowcap.replay(path) as replay:
        assert shuffle_range(100_000) == live
    assert replay.fidelity.entropy.count == 1


def test_a_draw_of_another_width_is_not_replayed(path):
    def draw(bits):
        return random.getrandbits(bits)

    with shadowcap.record(path):
        draw(200)
    with shadowcap.replay(path) as replay:
        assert draw(3) < 8
    assert replay.fidelity.entropy.status == "qualified"


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: random.sample(range(5), 50),
        lambda: random.choices([], k=50),
        lambda: random.shuffle(tuple(range(50))),
        lambda: random.sample(range(50)),
        lambda: random.getrandbits(-1),
        lambda: os.urandom(-1),
    ],
)
def test_errors_are_the_same(path, misuse):
    with pytest.raises(Exception) as unpatched:
        misuse()
    signature = inspect.signature(random.sample)
    with shadowcap.record(path), pytest.raises(unpatched.type) as recorded:
        assert inspect.signature(random.sample) == signature
        misuse()
    assert str(recorded.value) == str(unpatched.value)


def decompress_journal(path):
    decompressor = zstandard.ZstdDecompressor()
    return decompressor.stream_reader(io.BytesIO(path.read_bytes()), read_across_frames=True).read()


def get_encodings(value):
    if isinstance(value, int):
        return [b"%d" % value, b"%x" % value]
    return [value if isinstance(value, bytes) else value.encode()]


TOKENS = {
    "token_hex": lambda: secrets.token_hex(),
    "shortest token_hex": lambda: secrets.token_hex(4),
    "token_urlsafe": lambda: secrets.token_urlsafe(16),
    "token_bytes": lambda: secrets.token_bytes(),
    "urandom": lambda: os.urandom(16),
    "urandom in hex": lambda: os.urandom(8).hex(),
    "base64": lambda: base64.b64encode(os.urandom(16)).decode(),
    "base64 without padding": lambda: base64.urlsafe_b64encode(os.urandom(18)),
    "randbits": lambda: secrets.randbits(125),
    "randbelow as text": lambda: str(secrets.randbelow(10**24)),
    "randint": lambda: random.SystemRandom().randint(10**30, 10**31),
    "password": lambda: "".join(secrets.choice(string.ascii_letters) for _ in range(20)),
}


@pytest.mark.parametrize("generate", TOKENS.values(), ids=TOKENS)
def test_a_fresh_token_replays_and_is_never_written(path, generate):
    echo = shadowcap.wrap(lambda value: {"stored": value}, resource="store", name="echo")

    def work():
        value = generate()
        assert echo(value) == {"stored": value}
        return value

    with shadowcap.record(path):
        live = work()
        raw_files = b"".join(file.read_bytes() for file in path.parent.iterdir())
    with shadowcap.replay(path):
        assert work() != live
    assert b"stored" in decompress_journal(path)
    assert not [item for item in get_encodings(live) if item in raw_files + decompress_journal(path)]


def test_a_fresh_token_replays_in_a_new_process(run_python):
    source = """
        import secrets, sys, shadowcap

        @shadowcap.port(resource="mail")
        def send(link):
            assert sys.argv[1] == "record"
            return f"sent {link}"

        with getattr(shadowcap, sys.argv[1])("run.scap"):
            link = f"/reset/{secrets.token_urlsafe()}/confirm"
            print(send(link) == f"sent {link}")
    """
    assert run_python(source, "record").stdout == run_python(source, "replay").stdout == "True\n"


def test_tokens_that_a_port_generates_are_redacted_and_cannot_be_swapped(path):
    issue = shadowcap.wrap(lambda user: secrets.token_hex(), resource="login", name="issue")
    use = shadowcap.wrap(lambda value: "ok", resource="login", name="use")

    def work(token_index):
        issued = [issue("ann"), issue("bob")]
        use(issued[token_index])
        return issued

    with shadowcap.record(path):
        live = work(0)
    assert not [item for item in live if item.encode() in decompress_journal(path)]
    with shadowcap.replay(path):
        work(0)
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        work(1)


def test_a_uuid_is_not_redacted(path):
    store = shadowcap.wrap(lambda value: None, resource="store", name="put")
    with shadowcap.record(path):
        key = uuid.uuid4().hex
        store(key)
    assert [call.arguments for call in shadowcap.open_journal(path).calls()] == [{"value": key}]


def test_a_uuid_that_is_sent_as_a_secret_is_removed_from_the_journal(path):
    login = shadowcap.wrap(lambda api_key: "ok", resource="store", name="login")

    def work():
        key = uuid.uuid4()
        login(str(key))
        return key

    with shadowcap.record(path):
        live = work()
    assert str(live).encode() not in decompress_journal(path)
    with shadowcap.replay(path):
        assert work() != live
