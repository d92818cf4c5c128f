"""A client that knows only store.proto, as one in another language would."""

import hashlib
import subprocess

import grpc
from google.protobuf.message_factory import GetMessageClass

from ucm.daemon.protocol.v1 import store_pb2 as pb

FAMILY = pb.Family(namespace=bytes(32), layers=3, page_bytes=1000, model="plain", block_tokens=16)


def blocks(count, salt="", family=FAMILY):
    keys = b"".join(hashlib.sha256(f"{salt} {number}".encode()).digest() for number in range(count))
    return pb.Blocks(family=family, keys=keys)


def content(request):
    size = request.family.layers * request.family.page_bytes
    return b"".join(
        hashlib.shake_128(request.keys[at : at + 32]).digest(size) for at in range(0, len(request.keys), 32)
    )


class Plain:
    def __init__(self, daemon, token=None, credentials=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = (
            grpc.secure_channel(daemon.address, credentials, options)
            if credentials
            else grpc.insecure_channel(daemon.address, options)
        )
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def call(self, name, request=None):
        method = pb.DESCRIPTOR.services_by_name["Store"].methods_by_name[name]
        kind = "_".join("stream" if each else "unary" for each in (method.client_streaming, method.server_streaming))
        call = getattr(self.channel, kind)(
            f"/ucm.v1.Store/{name}",
            lambda message: message if isinstance(message, bytes) else message.SerializeToString(),
            GetMessageClass(method.output_type).FromString,
        )
        return call(pb.Empty() if request is None else request, timeout=30, metadata=self._metadata)

    def status(self, name, request=None):
        try:
            reply = self.call(name, request)
            if hasattr(reply, "__next__"):
                next(reply)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def put(self, request, data=None):
        data = content(request) if data is None else data
        pieces = [pb.PutRequest(data=data[at : at + 70_001]) for at in range(0, len(data), 70_001)]
        return self.call("Put", iter([pb.PutRequest(blocks=request), *pieces])).blocks

    def get(self, request):
        """The leading intact blocks, as `content` has them."""
        pages, size, intact = {}, request.family.page_bytes, 0
        for reply in self.call("Get", pb.GetRequest(blocks=request)):
            intact = intact if reply.positions else reply.intact_blocks
            layers = range(reply.first_layer, reply.first_layer + reply.layer_count)
            places = [(position, layer) for layer in layers for position in reply.positions]
            pages |= {place: reply.data[at * size : (at + 1) * size] for at, place in enumerate(places)}
        return b"".join(pages[block, layer] for block in range(intact) for layer in range(request.family.layers))


def make_certificate(folder, name, signed_by=None):
    """Returns the files of the certificate and its key."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "2",
    ]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    command += ["-CA", signed_by[0], "-CAkey", signed_by[1]] if signed_by else []
    subprocess.run(command, check=True, capture_output=True)
    return cert, key
