import argon2
import bcrypt
import pytest
from passlib.context import CryptContext
from pwdlib import PasswordHash
from pwdlib.hashers.argon2 import Argon2Hasher
from werkzeug.security import check_password_hash, generate_password_hash

import shadowcap
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.adapters.inbound.support import call_wsgi, read_stored_bytes, replay_request

FAST_PARAMETERS = {"time_cost": 1, "memory_cost": 8, "parallelism": 1}
ARGON2, PWDLIB = argon2.PasswordHasher(**FAST_PARAMETERS), PasswordHash([Argon2Hasher(**FAST_PARAMETERS)])
PASSLIB = CryptContext(["pbkdf2_sha256"], pbkdf2_sha256__rounds=1)


def verify_argon2(password, password_hash):
    try:
        return ARGON2.verify(password_hash, password) and not ARGON2.check_needs_rehash(password_hash)
    except argon2.exceptions.VerifyMismatchError:
        return False


HASHERS = {
    "argon2": (lambda password: ARGON2.hash(password), verify_argon2),
    "bcrypt": (
        lambda password: bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode(),
        lambda password, password_hash: bcrypt.checkpw(password.encode(), password_hash.encode()),
    ),
    "passlib": (lambda password: PASSLIB.hash(secret=password), lambda *pair: PASSLIB.verify(*pair)),
    "pwdlib": (lambda password: PWDLIB.hash(password), lambda *pair: PWDLIB.verify_and_update(*pair)[0]),
    "werkzeug": (
        lambda password: generate_password_hash(password, "pbkdf2:sha256:1"),
        lambda password, password_hash: check_password_hash(password_hash, password),
    ),
}


@shadowcap.port(resource="users")
class Users:
    def save(self, column):
        Users.column = column

    def load(self):
        return Users.column


def create_app(hash_password, verify_password):
    def app(environ, start_response):
        password = environ["HTTP_X_PASSWORD"]
        if environ["PATH_INFO"] == "/join":
            Users().save(hash_password(password))
        start_response("200 OK" if verify_password(password, Users().load()) else "401 Unauthorized", [])
        return []

    return ShadowcapMiddleware(app)


@pytest.mark.parametrize("library", HASHERS)
def test_a_login_replays_and_stores_neither_the_password_nor_its_hash(path, library):
    hash_password, verify_password = HASHERS[library]
    with shadowcap.capture(path):
        for target, password in ("/join", "hunter2"), ("/login", "hunter2"), ("/login", "hunter3"):
            call_wsgi(create_app(hash_password, verify_password), target, HTTP_X_PASSWORD=password)
    assert not any(secret in read_stored_bytes(path) for secret in (b"hunter", Users.column[-20:].encode()))
    assert [
        replay_request(path, create_app(hash_password, verify_password), index).status for index in range(3)
    ] == [200, 200, 401]
    with pytest.raises(shadowcap.UnusedCalls, match=f"{library}.verify"):
        replay_request(path, create_app(hash_password, lambda password, password_hash: True), 1)
