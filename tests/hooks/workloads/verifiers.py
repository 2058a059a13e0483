"""JWTs, signers and password hashers, called within a request."""

import flask
import itsdangerous
import jwt

from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.adapters.auth.test_passwords import HASHERS, PASSLIB, PWDLIB
from tests.adapters.inbound.support import call_wsgi

KEY = "a-signing-key-of-at-least-32-bytes"


def call_in_request(function):
    results = []

    def app(environ, start_response):
        results.append(function())
        start_response("200 OK", [])
        return []

    call_wsgi(ShadowcapMiddleware(app))
    return results


class LocalKeyClient(jwt.PyJWKClient):
    def fetch_data(self):
        return {
            "keys": [
                {
                    "kty": "oct",
                    "alg": "HS256",
                    "kid": "one",
                    "k": jwt.utils.base64url_encode(KEY.encode()).decode(),
                }
            ]
        }


def exercise_pyjwt():
    def sign_and_verify():
        token = jwt.encode({"sub": "ada"}, key=KEY, headers={"kid": "one"})
        key = LocalKeyClient("http://127.0.0.1/keys").get_signing_key(
            kid=jwt.get_unverified_header(token)["kid"]
        )
        return jwt.decode(token, key.key, algorithms=["HS256"])

    return call_in_request(sign_and_verify)


def exercise_itsdangerous():
    signers = itsdangerous.Signer(KEY), itsdangerous.TimestampSigner(KEY)
    return call_in_request(lambda: [item.unsign(signed_value=item.sign(value="ada")) for item in signers])


def exercise_password_hashers():
    results = [verify("hunter2", make_hash("hunter2")) for make_hash, verify in HASHERS.values()]
    results.append(PASSLIB.verify_and_update("hunter2", hash=PASSLIB.hash("hunter2")))
    return [*results, PWDLIB.verify("hunter3", hash=PWDLIB.hash("hunter2"))]


def exercise_flask_error_page():
    site = flask.Flask("site")
    site.get("/")(lambda: 1 / 0)
    return call_wsgi(ShadowcapMiddleware(site))
