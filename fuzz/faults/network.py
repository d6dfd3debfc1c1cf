"""Hosts, which are network namespaces, and the router between them. It needs Linux and root.

A namespace has no name and lives as long as the `cat` that holds it, which ends when its input
closes. So nothing is left behind, and no rule or queue ever touches the machine's own network.
"""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

PORTS = {"handshake": 5557, "input": 5558, "output": 5559}
CLIENT_IP = "10.0.0.2"


def address_of(role: str) -> str:
    """Return where the client binds one of its sockets."""
    return f"tcp://{CLIENT_IP}:{PORTS[role]}"


class Host:
    """A network namespace, whose address is 10.0.`number`.2."""

    def __init__(self, stack: contextlib.ExitStack, number: int) -> None:
        self.number, self.ip = number, f"10.0.{number}.2"
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        # Before that line the process is still in the machine's own namespace.
        if holder.stdout is None or not holder.stdout.readline():
            raise RuntimeError("cannot make a network namespace: that needs Linux and root")
        self.pid = holder.pid

    def start(self, *words: str, **options: Any) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(self._inside(*words), **options)

    def run(self, script: str) -> str:
        result = subprocess.run(self._inside("sh", "-ec", script), capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{script}: {result.stderr}")
        return result.stdout

    def _inside(self, *words: str) -> list[str]:
        return ["nsenter", f"-t{self.pid}", "--net", *words]


@dataclass(frozen=True, order=True)
class Connection:
    """A TCP connection from an engine's host to the client's socket `role`."""

    role: str
    port: int


class Network:
    """The client's host and those of its engines, each on a link of its own to one router."""

    def __init__(self, stack: contextlib.ExitStack, engine_hosts: int) -> None:
        self.client, *self.engines = hosts = [Host(stack, n) for n in range(1 + engine_hosts)]
        self.router = Host(stack, len(hosts))
        self.router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
        for host in hosts:
            link, gateway = f"link{host.number}", f"10.0.{host.number}.1"
            self.router.run(
                f"ip link add name {link} type veth peer name eth0 netns {host.pid};"
                f"ip address add {gateway}/24 dev {link}; ip link set {link} up"
            )
            host.run(
                f"ip address add {host.ip}/24 dev eth0; ip link set eth0 up; ip link set lo up;"
                f"ip route add default via {gateway}"
            )

    @contextlib.contextmanager
    def dropping(self, *matches: str) -> Iterator[None]:
        """Drop the packets that fit any of these nftables expressions."""
        rules = "".join(f"{match} drop; " for match in matches)
        chain = f"chain drops {{ type filter hook forward priority 0; {rules}}}"
        self.router.run(f"nft 'table ip nemesis {{ {chain}; }}'")
        yield
        self.router.run("nft delete table ip nemesis")

    @contextlib.contextmanager
    def delaying(self, host: Host, kilobits: int) -> Iterator[None]:
        """Make packets to `host` queue before a slow link. Not every kernel has netem."""
        link = f"dev link{host.number} root"
        self.router.run(f"tc qdisc add {link} tbf rate {kilobits}kbit burst 2k latency 500ms")
        yield
        self.router.run(f"tc qdisc delete {link}")

    def connections(self, engine: Host) -> list[Connection]:
        roles = {port: role for role, port in PORTS.items()}
        found = []
        for line in engine.run("ss -Htn state established").splitlines():
            own, peer = (int(end.rpartition(":")[2]) for end in line.split()[2:4])
            found.append(Connection(roles[peer], own))
        return sorted(found)

    def reset(self, engine: Host, connection: Connection, *, at_client: bool) -> None:
        """Destroy one end of a connection. Its kernel sends the other end a reset."""
        if at_client:
            self.client.run(f"ss -Ktn dst {engine.ip}:{connection.port}")
        else:
            engine.run(f"ss -Ktn src {engine.ip}:{connection.port}")

    def reset_all(self, engine: Host) -> None:
        self.client.run(f"ss -Ktn dst {engine.ip}")

    def has_orphans(self, engine: Host) -> bool:
        """Return whether the kernel still tries to deliver what a closed socket had sent."""
        return bool(engine.run("ss -Htn state fin-wait-1 state closing state last-ack"))
