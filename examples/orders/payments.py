"""A payment API for the order service to depend on. Only a card payment has a card in its receipt."""

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


async def create_charge(request):
    body = await request.json()
    receipt = {"charge": f"ch-{body['order']}", "cents": body["cents"], "method": body["method"]}
    return JSONResponse(receipt | ({"card": {"brand": "visa"}} if body["method"] == "card" else {}))


app = Starlette(routes=[Route("/charges", create_charge, methods=["POST"])])
