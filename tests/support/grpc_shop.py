"""A gRPC service with all four shapes of call, built without protoc. As a script it prints its port."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto
FIELDS = {"name": Field.TYPE_STRING, "count": Field.TYPE_INT32, "password": Field.TYPE_STRING}
SHAPES = {"Get": "unary_unary", "List": "unary_stream", "Sum": "stream_unary", "Chat": "stream_stream"}

_file = descriptor_pb2.FileDescriptorProto(name="shop.proto", package="shop", syntax="proto3")
_file.message_type.add(name="Item").field.extend(
    Field(name=name, number=number, type=kind, label=Field.LABEL_OPTIONAL)
    for number, (name, kind) in enumerate(FIELDS.items(), 1)
)
descriptor_pool.Default().Add(_file)
Item = message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName("shop.Item"))


def create_stub(channel):
    return SimpleNamespace(
        **{
            name: getattr(channel, shape)(f"/shop.Stock/{name}", Item.SerializeToString, Item.FromString)
            for name, shape in SHAPES.items()
        }
    )


def create_status_details():
    """A google.rpc.Status with an Item, and a message of a type that no client has, with a map in it."""
    known = any_pb2.Any()
    known.Pack(Item(name="visible", password="hush5"))
    unknown = any_pb2.Any(
        type_url="type.googleapis.com/shop.Reason", value=b"\x1a\x10\n\x07api_key\x12\x05hush6"
    )
    details = (detail.SerializeToString() for detail in (known, unknown))
    return b"\x08\x07\x12\x06denied" + b"".join(b"\x1a%c%b" % (len(detail), detail) for detail in details)


def apply_requested_failure(item, context):
    """Some item names select an error status, or no response until the caller cancels."""
    if item.name == "missing":
        context.set_trailing_metadata([("reason", "sold out")])
        context.abort(grpc.StatusCode.NOT_FOUND, "no such item")
    if item.name == "denied":
        context.set_trailing_metadata([("grpc-status-details-bin", create_status_details())])
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "denied")
    if item.name == "slow":
        finished = threading.Event()
        if context.add_callback(finished.set):
            finished.wait(60)


class Stock:
    def __init__(self):
        self.served = itertools.count(1)

    def Get(self, item, context):
        apply_requested_failure(item, context)
        sent = dict(context.invocation_metadata())
        context.send_initial_metadata([("shop", sent.get("tenant", "none")), ("mark-bin", b"\0\xff")])
        if item.name == "login":
            context.set_trailing_metadata([("set-cookie", "id=hush7"), ("session-token-bin", b"hush8\xff")])
            return Item(name="login", password="hush9")
        return Item(name=item.name, count=next(self.served))

    def List(self, item, context):
        context.send_initial_metadata([("total", str(item.count))])
        yield from (Item(count=number) for number in range(item.count))
        apply_requested_failure(item, context)

    def Sum(self, items, context):
        total = 0
        for item in items:
            apply_requested_failure(item, context)
            total += item.count
        return Item(count=total)

    def Chat(self, items, context):
        for item in items:
            apply_requested_failure(item, context)
            yield Item(name=item.name.upper())


def start_server():
    stock, server = Stock(), grpc.server(ThreadPoolExecutor(16))
    handlers = {
        name: getattr(grpc, f"{shape}_rpc_method_handler")(
            getattr(stock, name), Item.FromString, Item.SerializeToString
        )
        for name, shape in SHAPES.items()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Stock", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, port


if __name__ == "__main__":
    server, port = start_server()
    print(port, flush=True)
    server.wait_for_termination()
