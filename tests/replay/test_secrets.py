import traceback
from collections import UserDict

import pytest

import shadowcap
from shadowcap import MissingCall
from tests.support.fakes import read_journal_bytes

SECRET = "tulip-marker-8f3a91c2"


class Api:
    api_key = SECRET

    def login(self, user, password):
        return {"access_token": f"{SECRET}-of-{user}"}

    def bare_token(self, user):
        return f"{SECRET}-of-{user}"

    def fetch(self, key, token=None):
        return key

    def get_token(self):
        return SECRET

    def set_password(self, user, value):
        return user

    def connect(self, dsn):
        raise ConnectionError(f"cannot reach {dsn}")

    @shadowcap.operation(secret=["return"])
    def pin(self):
        return "4821x"


api = shadowcap.wrap(Api(), resource="api")


def connect_and_fail(dsn):
    with pytest.raises(ConnectionError, match="cannot reach"):
        api.connect(dsn)


@pytest.mark.parametrize(
    "use",
    [
        lambda secret: api.login("ann", secret),
        lambda secret: api.login(password=secret, user="ann"),
        lambda secret: api.fetch({"outer": [{"Authorization": f"Bearer {secret}"}]}),
        lambda secret: api.fetch(f"https://ann:{secret}@example.com/?q=1"),
        lambda secret: connect_and_fail(f"host=db password={secret}"),
        lambda secret: api.api_key,
        lambda secret: api.get_token(),
        lambda secret: api.set_password("ann", secret),
        lambda secret: (api.fetch(f"named later: {secret}"), api.fetch(1, token=secret)),
        lambda secret: shadowcap.entry("job")(lambda token: api.fetch(1, token))(secret),
        lambda secret: api.fetch(1, iter([{"password": secret}])),
    ],
)
def test_a_secret_stays_out_of_the_journal_and_a_dummy_replays(path, use):
    with shadowcap.record(path):
        use(SECRET)
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        use("a-dummy-for-the-tests")


def test_a_named_secret_never_reaches_the_ring(path):
    with shadowcap.record(path):
        api.login("ann", SECRET)
        api.fetch("a plain marker")
        (ring,) = (file.read_bytes() for file in path.parent.iterdir() if file != path)
    assert b"a plain marker" in ring
    assert SECRET.encode() not in ring


def test_a_result_can_be_declared_secret(path):
    with shadowcap.record(path):
        assert api.pin() == "4821x"
    assert b"4821x" not in read_journal_bytes(path)


@pytest.mark.parametrize(
    "token_of", [lambda user: api.login(user, "pw")["access_token"], lambda user: api.bare_token(user)]
)
def test_sending_another_tenants_token_is_a_miss(path, token_of):
    def run_flow(token_owner):
        tokens = {user: token_of(user) for user in ("ann", "bob")}
        return api.fetch("orders", token=tokens[token_owner])

    with shadowcap.record(path):
        run_flow("ann")
    assert f"{SECRET}-of-ann".encode() not in read_journal_bytes(path)
    with shadowcap.replay(path) as replay:
        assert run_flow("ann") == "orders"
    assert replay.fidelity.values.status == "qualified"
    with pytest.raises(MissingCall, match="token"), shadowcap.replay(path):
        run_flow("bob")


def test_a_run_must_send_the_secret_that_it_was_given(path):
    def job(send):
        return shadowcap.entry("job")(lambda token: api.fetch("orders", token=send(token)))

    with shadowcap.record(path):
        job(lambda token: token)(SECRET)
    (run,) = shadowcap.open_journal(path).runs()
    with shadowcap.replay(path):
        job(lambda token: token)(**run.arguments)
    with pytest.raises(MissingCall, match="another secret"), shadowcap.replay(path):
        job(lambda token: "somebody-elses-token")("a-dummy-for-the-tests")


def test_a_miss_does_not_show_the_secret(path):
    with shadowcap.record(path):
        api.login("ann", SECRET)
    with pytest.raises(MissingCall) as raised, shadowcap.replay(path) as replay:
        api.login(f"postgres://bob:{SECRET}@db", SECRET)
    output = (
        "".join(traceback.format_exception(raised.value)) + str(replay.fidelity) + replay.fidelity.to_json()
    )
    assert "user" in output
    assert SECRET not in output


def test_users_can_add_names_and_a_finder(path):
    settings = {
        "secret_names": ["iban"],
        "find_secrets": lambda text: [text] if text.startswith("SSN") else [],
    }
    with shadowcap.record(path, **settings):
        api.fetch({"iban": "DE-1234", "note": "SSN 078-05"})
    assert b"DE-1234" not in read_journal_bytes(path)
    assert b"078-05" not in read_journal_bytes(path)
    with shadowcap.replay(path, **settings):
        assert api.fetch({"iban": "DE-0000", "note": "SSN 000-00"})["iban"] == "DE-0000"


def test_a_secret_in_the_name_of_a_resource_or_a_scope_is_masked(path):
    def run_flow(password):
        dsn = f"postgres://ann:{password}@db/shop"
        with shadowcap.scope(f"sync {dsn}"):
            return shadowcap.wrap(abs, resource=dsn)(-1)

    with shadowcap.record(path):
        run_flow(SECRET)
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert run_flow("dummy") == 1


class Headers(UserDict):
    def add_header(self, name, *values):
        self[name] = values[0]


def test_an_item_or_a_header_under_a_secret_name_is_removed(path):
    def run_flow(key):
        live = Headers({"Set-Cookie": f"id={SECRET}-1; Path=/", "X-Auth-Token": f"{SECRET}-2", "Age": "7"})
        headers = shadowcap.wrap(live, "headers")
        headers["X-Api-Key"] = f"{key}-3"
        headers.add_header("Authorization", f"Bearer {key}-4")
        return headers["Set-Cookie"], headers.get("X-Auth-Token"), headers["Age"]

    with shadowcap.record(path):
        run_flow(SECRET)
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        cookie, _, age = run_flow("dummy")
    assert (cookie[:3], cookie[-8:], age) == ("id=", "; Path=/", "7")


class Register:
    @shadowcap.operation(secret=["card"])
    def pay(self, card):
        return True


class OverridingRegister(Register):
    def pay(self, card):
        return True


def test_a_declared_secret_outlives_an_override_and_further_rules(path):
    with shadowcap.record(path):
        shadowcap.wrap(OverridingRegister()).pay("4111-1")
        shadowcap.wrap(Register(), operations={"pay": shadowcap.operation(name="charge")}).pay("4111-2")
    assert b"4111-" not in read_journal_bytes(path)


class CookieJar:
    def __len__(self):
        return 1

    def __getitem__(self, name):
        return f"{SECRET}-1"


class Vault:
    cookies = CookieJar()

    @shadowcap.operation(secret=["return"])
    def codes(self):
        yield f"{SECRET}-2"

    @shadowcap.operation(secret=["return[*].born"])
    def people(self):
        yield {"name": "Ann", "born": f"{SECRET}-3"}


def test_what_is_read_through_a_secret_handle_is_removed(path):
    vault = shadowcap.wrap(Vault())

    def run_flow():
        read = [vault.cookies["id"], *vault.codes()]
        return len(read), len(vault.cookies), [person["name"] for person in vault.people()]

    with shadowcap.record(path):
        run_flow()
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert run_flow() == (2, 1, ["Ann"])
