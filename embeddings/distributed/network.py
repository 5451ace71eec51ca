"""Choose the network interface on which Gloo listens.

By default, Gloo advertises the address that the hostname resolves to, which is 127.0.1.1 on Debian and Ubuntu.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def find_source_address(host: str) -> str:
    """Return this machine's source address on the route to `host`. Connecting a UDP socket sends no packet."""
    errors = []
    for family, socket_type, _, _, address in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):  # IPv4 first
        try:
            with socket.socket(family, socket_type) as udp_socket:
                udp_socket.connect(address)
                return udp_socket.getsockname()[0]
        except OSError as error:
            errors.append(error)
    raise errors[0]


def find_interface(address: str) -> str:
    """Return the name of the interface that has `address`."""
    address = LOOPBACK if is_loopback(address) else address.partition("%")[0]
    interfaces = psutil.net_if_addrs().items()
    return next(
        name for name, entries in interfaces if any(entry.address.partition("%")[0] == address for entry in entries)
    )


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def select_gloo_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME, if unset, to the interface that routes to the rendezvous host. This is a collective.

    If the rendezvous node reaches itself over loopback, it uses its route to another node instead.
    """
    address = find_source_address(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", address)
    if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == world_size:
        address = LOOPBACK
    elif is_loopback(address):
        addresses = (store.get(f"address/{peer_rank}").decode() for peer_rank in range(world_size))
        address = find_source_address(
            next((peer_address for peer_address in addresses if not is_loopback(peer_address)), LOOPBACK)
        )
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = find_interface(address)
