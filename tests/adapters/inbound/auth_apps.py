"""Applications with real authentication."""

import secrets
import time

import flask
import itsdangerous
import jwt
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPBasic, HTTPBearer
from starlette.middleware.sessions import SessionMiddleware

import shadowcap
from shadowcap.adapters import asgi, wsgi
from tests.adapters.inbound.support import stock

SIGNING_KEY = "the-real-signing-key-of-32-bytes-or-more"
DUMMY_SIGNING_KEY = "a-dummy-key-that-is-just-as-long-as-that"
PASSWORD = "hunter2+pw"
REFRESH_TOKEN = "refresh-me-8c1f00d2b7"
API_KEY = "own-key-51d0c3aa9e"


@shadowcap.port(resource="auth")
def check_password(user, password):
    return password == PASSWORD


def create_fastapi_app(key, audience="shop"):
    app = FastAPI()
    app.add_middleware(SessionMiddleware, secret_key=key, max_age=60)
    app.add_middleware(asgi.ShadowcapMiddleware)

    @app.post("/login")
    async def login(body: dict, request: Request):
        if not check_password(body["user"], body["password"]):
            raise HTTPException(401)
        request.session.update(user=body["user"], refresh_token=body["refresh_token"])
        claims = {"sub": body["user"], "aud": audience, "exp": int(time.time()) + body.get("seconds", 60)}
        return {"granted": jwt.encode(claims, key)}

    def authenticate(token):
        try:
            unverified = jwt.api_jwt.decode_complete(token, options={"verify_signature": False})
            assert jwt.get_unverified_header(token) == unverified["header"] == {"alg": "HS256", "typ": "JWT"}
            return jwt.decode(token, key, ["HS256"], audience=audience)["sub"]
        except jwt.ExpiredSignatureError:
            raise HTTPException(401, "expired") from None
        except jwt.InvalidTokenError:
            raise HTTPException(401, "invalid") from None

    @app.get("/me")
    def me(bearer=Depends(HTTPBearer())):  # noqa: B008
        return [authenticate(bearer.credentials), stock.count("me")]

    @app.get("/link/{token}")
    async def link(token: str):
        return authenticate(token)

    @app.get("/assertion")
    async def assertion(request: Request):
        return authenticate(request.headers["x-identity"])

    @app.get("/session")
    async def session(request: Request):
        return request.session["user"], stock.forward(request.session["refresh_token"])

    @app.get("/basic")
    async def basic(credentials=Depends(HTTPBasic())):  # noqa: B008
        return check_password(credentials.username, credentials.password)

    @app.get("/forward")
    async def forward(request: Request):
        return stock.forward(request.headers["authorization"])

    @app.get("/own/{number}")
    async def check_api_key(number: int, request: Request):
        if not secrets.compare_digest(request.headers["x-api-key"], API_KEY):
            raise HTTPException(403)
        return stock.count(number)

    return app


def create_flask_app(key):
    app = flask.Flask("site")
    app.secret_key = key
    app.wsgi_app = wsgi.ShadowcapMiddleware(app.wsgi_app)
    link_serializer = itsdangerous.URLSafeTimedSerializer(key, salt="links")

    @app.post("/login")
    def login():
        form = flask.request.form
        if not check_password(form["user"], form["password"]):
            flask.abort(401)
        flask.session.update(user=form["user"], refresh_token=form["refresh_token"], padding=("a",) * 99)
        return {"link": f"/confirm/{link_serializer.dumps(form['user'])}"}

    @app.get("/session")
    def session():
        return [flask.session["user"], stock.forward(flask.session["refresh_token"])]

    @app.get("/confirm/<token>")
    def confirm(token):
        try:
            return link_serializer.loads(token, max_age=flask.request.args.get("age", 60, int))
        except itsdangerous.SignatureExpired as error:
            return f"expired for {link_serializer.load_payload(error.payload)}", 410
        except itsdangerous.BadSignature:
            return "forged", 403

    return app
