"""The application for real servers: three frameworks under a capture. As a script, it replays every run."""

import os
import sys

import shadowcap

if __name__ != "__main__":
    shadowcap.capture("captures").start()
if {"gevent", "--preload"} <= {*sys.argv}:  # Django needs that before it is imported
    __import__("gevent.monkey").monkey.patch_all()

import asyncio
import json
import time
import urllib.request

import flask
import time_machine
from fastapi import BackgroundTasks, Request
from fastapi.responses import StreamingResponse

from shadowcap.adapters import asgi, inbound, wsgi
from tests.adapters.inbound import django_site
from tests.adapters.inbound.auth_apps import create_fastapi_app, create_flask_app
from tests.adapters.inbound.support import stock

fastapi_app, flask_app = (
    create_fastapi_app(os.environ["SITE_SIGNS_WITH"]),
    create_flask_app(os.environ["SITE_SIGNS_WITH"]),
)


def fetch_dependency(name):
    with urllib.request.urlopen(f"{os.environ['DEPENDENCY']}/{name}") as response:
        return response.read().decode()


@fastapi_app.middleware("http")
async def add_stock_header(request, call_next):
    response = await call_next(request)
    response.headers["x-stock"] = str(await stock.count_async("stamp"))
    return response


@fastapi_app.post("/orders/{name}")
async def create_order(name: str, request: Request, tasks: BackgroundTasks):
    tasks.add_task(stock.count, "afterwards")
    return [len(await request.body()), await asyncio.to_thread(fetch_dependency, name)]


@fastapi_app.get("/orders/{name}")
def get_order(name: str):
    return [fetch_dependency(name), time.time(), 1 / (name != "broken")]


@fastapi_app.get("/events")
async def stream_events():
    async def generate_events():
        while True:
            yield b"%d\n" % await stock.count_async("event")
            await asyncio.sleep(0.005)

    return StreamingResponse(generate_events())


@flask_app.route("/orders/<name>", methods=["GET", "POST"])
def handle_order(name):
    return [len(flask.request.get_data()), fetch_dependency(name), time.time(), 1 / (name != "broken")]


@flask_app.get("/events")
def stream_flask_events():
    return (time.sleep(0.005) or f"{stock.count('event')}\n" for _ in iter(int, 1))


@flask_app.get("/file")
def send_file():
    return flask.send_file(__file__)


@asgi.ShadowcapMiddleware
async def asgi_app(scope, receive, send):
    await (django_site.asgi_app if scope.get("path", "").startswith("/django") else fastapi_app)(
        scope, receive, send
    )


@wsgi.ShadowcapMiddleware
def wsgi_app(environ, start_response):
    return (django_site.wsgi_app if environ["PATH_INFO"].startswith("/django") else flask_app)(
        environ, start_response
    )


def replay_all(app):
    journal = shadowcap.open_journal("captures")
    for run in journal.runs():
        try:
            with shadowcap.replay("captures", run=run.id):
                response_text = inbound.send_request(app, run).text
        except shadowcap.ReplayError as error:
            yield {"name": run.name, "failure": str(error)}
        else:
            yield {"name": run.name, "answer": response_text, **inbound.describe(run)._asdict()}


if __name__ == "__main__":
    with time_machine.travel(time.time() + 21 * 24 * 3600):
        print(json.dumps(list(replay_all(globals()[sys.argv[1]]))))
