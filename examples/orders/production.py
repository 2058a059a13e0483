"""The order service as it is deployed: with every request captured."""

from orders import app as orders

import shadowcap
from shadowcap.adapters.asgi import ShadowcapMiddleware

shadowcap.capture("captures").start()
app = ShadowcapMiddleware(orders)
