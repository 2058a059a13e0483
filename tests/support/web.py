"""A small web application, as ASGI and as WSGI, for the commands that read requests."""

from fastapi import FastAPI
from flask import Flask

import shadowcap

stock = shadowcap.wrap({"tea": 3}.get, resource="stock", name="count")
api = FastAPI()


@api.get("/items/{name}")
def get_item(name: str):
    return {"left": stock(name) - 1}


@api.get("/items/{name}/picture")
async def get_picture(name: str):
    return name


def create_flask_app():
    app = Flask(__name__)
    app.get("/items/<name>")(get_item)
    return app
