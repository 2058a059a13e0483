"""Sends the order service 100 orders from 8 customers at once, and reads each back. One is paid by wallet."""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import jwt
from orders import JWT_KEY

URL = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"


def send_order(client, index):
    token = jwt.encode({"sub": f"customer-{index % 8}", "exp": int(time.time()) + 60}, JWT_KEY)
    headers = {"Authorization": f"Bearer {token}", "Connection": "close"}
    order = {"sku": ("tea", "kettle", "cup")[index % 3], "quantity": 1 + index % 4}
    order["method"] = "wallet" if index == 61 else "card"
    response = client.post("/orders", json=order, headers=headers)
    if response.is_error:
        return [response.status_code]
    return [
        response.status_code,
        client.get(f"/orders/{response.json()['order']}", headers=headers).status_code,
    ]


with httpx.Client(base_url=URL, timeout=60) as client, ThreadPoolExecutor(8) as customers:
    visits = customers.map(send_order, [client] * 100, range(100))
    print(dict(sorted(Counter(status for visit in visits for status in visit).items())))
