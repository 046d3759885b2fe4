"""gRPC calls, blocking and under asyncio.

Each generation is a call of its own on the one connection, because Triton cancels whole calls only.
Triton 2.51 can leak a request whose cancel crosses its last response, so a call that has sent one is
read to its end before the caller, who may then leave, sees that response.
"""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from upwell_client import errors
from upwell_client.grpc_codec import GrpcCodec
from upwell_client.protocol import Codec, Exchange

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # The default grows to two minutes, during which a server that is back would still look absent.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
# The server keeps a generation's timeout too. Were the deadlines equal, its error would cross our cancel.
_GRACE_SECONDS = 0.5
_BY_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidArgument,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.InvalidArgument,
    grpc.StatusCode.UNIMPLEMENTED: errors.InvalidArgument,
    grpc.StatusCode.NOT_FOUND: errors.UnknownModel,
    grpc.StatusCode.CANCELLED: errors.Cancelled,
    grpc.StatusCode.UNAVAILABLE: errors.Unreachable,
}


class _Stub(service_pb2_grpc.GRPCInferenceServiceStub):
    def __init__(self, channel: Any) -> None:
        super().__init__(channel)
        # The same on the wire as a stream of one request, without a thread or task to feed that stream.
        self.ModelStreamInfer = channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    def start(self, exchange: Exchange, timeout: float | None) -> Any:
        method, message = exchange.request
        return getattr(self, method)(message, timeout=timeout)


def _is_last(message: Any) -> bool:
    return bool(
        message.error_message or message.infer_response.parameters["triton_final_response"].bool_param
    )


@contextmanager
def _typed_errors(url: str, timeout: float | None) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        status, details = error.code(), error.details() or ""
        if status == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise errors.timed_out(url, timeout) from None
        typed = errors.error_from(details, _BY_STATUS.get(status, errors.InternalError))
        raise (errors.unreachable(url, details) if isinstance(typed, errors.Unreachable) else typed) from None


class GrpcTransport:
    def __init__(self, url: str) -> None:
        self._url = url
        self.codec: Codec = GrpcCodec()
        self._channel = grpc.insecure_channel(urlsplit(url).netloc, _OPTIONS)
        self._stub = _Stub(self._channel)

    def call(self, exchange: Exchange, timeout: float | None) -> Any:
        with _typed_errors(self._url, timeout):
            return exchange.decode(self._stub.start(exchange, timeout))

    def stream(self, exchange: Exchange, timeout: float | None) -> Generator[Any, None, None]:
        with _typed_errors(self._url, timeout):
            call = self._stub.start(exchange, timeout and timeout + _GRACE_SECONDS)
            try:
                for message in call:
                    if _is_last(message):
                        with suppress(grpc.RpcError):
                            next(call, None)
                    yield exchange.decode(message)
            finally:
                call.cancel()

    def close(self) -> None:
        self._channel.close()


class AsyncGrpcTransport:
    def __init__(self, url: str) -> None:
        self._url = url
        self.codec: Codec = GrpcCodec()
        self._channel: grpc.aio.Channel | None = None
        self._stub: _Stub

    async def call(self, exchange: Exchange, timeout: float | None) -> Any:
        with _typed_errors(self._url, timeout):
            return exchange.decode(await self._start(exchange, timeout))

    async def stream(self, exchange: Exchange, timeout: float | None) -> AsyncGenerator[Any, None]:
        with _typed_errors(self._url, timeout):
            call = self._start(exchange, timeout and timeout + _GRACE_SECONDS)
            try:
                while (message := await call.read()) is not grpc.aio.EOF:
                    if _is_last(message):
                        with suppress(grpc.RpcError):
                            await call.read()
                    yield exchange.decode(message)
            finally:
                call.cancel()

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    def _start(self, exchange: Exchange, timeout: float | None) -> Any:
        # A channel belongs to the loop that it is made in, which may not have run when the client was made.
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(urlsplit(self._url).netloc, _OPTIONS)
            self._stub = _Stub(self._channel)
        return self._stub.start(exchange, timeout)
