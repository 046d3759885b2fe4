"""Where each port of `upwell serve` listens."""

import ipaddress
from dataclasses import dataclass
from typing import NamedTuple, Self

from upwell_server import network
from upwell_server.launcher.errors import LaunchError


class Listener(NamedTuple):
    address: str
    port: int

    def __str__(self) -> str:
        return network.authority(*self)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback


@dataclass(frozen=True)
class Listeners:
    http: Listener
    grpc: Listener
    metrics: Listener
    gateway: Listener

    @classmethod
    def choose(cls, host: str, triton_host: str | None, has_key: bool, ports: list[int]) -> Self:
        """`ports` are in the order of the fields."""
        public = network.resolve(host)
        # Triton asks for no key, so it would be a way around the gateway's.
        triton = network.resolve(triton_host or ("127.0.0.1" if has_key else public), "--triton-host")
        # No model answers on the metrics port, and Prometheus must reach it.
        metrics = public if ipaddress.ip_address(triton).is_loopback else triton
        return cls(*map(Listener, (triton, triton, metrics, public), ports))

    def require_free(self, with_gateway: bool) -> None:
        flag_of: dict[int, str] = {}
        for name, (address, port) in vars(self).items():
            if with_gateway or name != "gateway":
                if flag_of.setdefault(port, flag := f"--{name}-port") != flag:
                    raise LaunchError(f"{flag_of[port]} and {flag} are both {port}; each needs its own port")
                network.listen(address, port, flag).close()

    def triton_flags(self) -> list[str]:
        grpc = f"[{self.grpc.address}]" if ":" in self.grpc.address else self.grpc.address
        return [
            *(f"--http-address={self.http.address}", f"--http-port={self.http.port}"),
            *(f"--grpc-address={grpc}", f"--grpc-port={self.grpc.port}"),
            *(f"--metrics-address={self.metrics.address}", f"--metrics-port={self.metrics.port}"),
        ]
