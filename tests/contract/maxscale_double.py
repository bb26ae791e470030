"""As much of MaxScale 24.02 as the driver uses. Its monitor's ticks take no time."""

import asyncio
import copy
import json
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tests.support import recorded

RECORDINGS = recorded("maxscale-rest.jsonl")
GREETING = b"\x01\x00\x00\x00\x0a"


def recording_of(path):
    return copy.deepcopy(next(one["response"]["data"] for one in RECORDINGS if one["path"] == path))


def error(status, detail):
    return status, {"errors": [{"detail": detail}]}


@dataclass
class Server:
    place: tuple
    role: str = ""
    flags: set = field(default_factory=set)

    @property
    def state(self):
        shown = ["Maintenance"] if "maintenance" in self.flags else ["Drained"] * ("drain" in self.flags) + [self.role]
        return ", ".join([*filter(None, shown), "Running"])


class MaxscaleDouble:
    def __init__(self):
        self.writable, self.monitoring, self._listeners, self._clients = set(), True, [], []

    def set_up(self, places, services):
        self.servers = {name: Server(place) for name, place in places.items()}
        self.links = {key: list(places) for key in ["monitors/mon", *(f"services/{name}" for name in services)]}
        self.attributes = {f"services/{name}": recording_of("/v1/services/rw")["attributes"] for name in services}
        self.attributes["monitors/mon"] = recording_of("/v1/monitors/mon")["attributes"]
        for name in services:
            self.attributes[f"services/{name}"]["parameters"] |= {
                "transaction_replay": True,
                "retain_last_statements": 20,
            }

    def _tick(self):
        watched = [self.servers[name] for name in self.links["monitors/mon"]] if self.monitoring else []
        follower = "Slave" if any(server.place in self.writable for server in watched) else ""
        for server in watched:
            server.role = "Master" if server.place in self.writable else follower

    def answer(self, method, target, body):
        self._tick()
        url = urlsplit(target)
        parts = url.path.strip("/").split("/")[1:]
        key = "/".join(parts[:2])
        if parts[:1] == ["servers"] and len(parts) > 1 and parts[1] not in self.servers:
            return error(404, f"{parts[1]} is not a server")
        match method, parts:
            case "GET", ["maxscale"]:
                return 200, {"data": recording_of("/v1/maxscale")}
            case "GET", ["servers"]:
                return 200, {"data": [self._describe(name) for name in self.servers]}
            case "GET", ["sessions"]:
                return 200, {"data": []}
            case "GET", [_, _] if key in self.attributes:
                return 200, {"data": {"attributes": self.attributes[key]}}
            case "PUT", ["servers", name, verb]:
                return self._change_state(name, verb, parse_qs(url.query)["state"][0])
            case "PUT", ["monitors", _, verb]:
                self.monitoring = verb == "start"
                self.attributes[key]["state"] = "Running" if self.monitoring else "Stopped"
            case "PATCH", [_, _, "relationships", "servers"]:
                self.links[key] = [one["id"] for one in body["data"]]
            case "PATCH", ["services" | "monitors", _]:
                return self._change_parameters(
                    self.attributes[key]["parameters"], body["data"]["attributes"]["parameters"]
                )
            case ("POST", ["servers"]) | ("PATCH", ["servers", _]):
                name, parameters = parts[1:] or [body["data"]["id"]], body["data"]["attributes"]["parameters"]
                if "address" in parameters:
                    self.servers.setdefault(name[0], Server(())).place = (parameters["address"], parameters["port"])
            case _:
                return 404, None
        return 204, None

    def _describe(self, name):
        server = self.servers[name]
        attributes = {"state": server.state, "replication_lag": 0}
        attributes["parameters"] = dict(zip(("address", "port"), server.place, strict=True))
        relationships = {}
        for kind, owner in (key.split("/") for key, members in self.links.items() if name in members):
            relationships.setdefault(kind, {"data": []})["data"].append({"id": owner, "type": kind})
        return {"id": name, "attributes": attributes, "relationships": relationships}

    def _change_state(self, name, verb, state):
        server, monitored = self.servers[name], self.monitoring and name in self.links["monitors/mon"]
        if state in ("maintenance", "drain"):
            if verb == "set" and monitored and server.role == "Master":
                return error(400, "The server is primary")
            server.flags = server.flags | {state} if verb == "set" else server.flags - {state}
        elif state != "master" or monitored:
            return error(400, "Status was not modified.")
        else:
            server.role = "Master" if verb == "set" else ""
        return 204, None

    def _change_parameters(self, present, wanted):
        lag = wanted.get("max_replication_lag", "")
        if wanted.keys() - present.keys() or not isinstance(lag, str):
            return error(400, "The parameter is unrecognized.")
        present |= wanted | ({"max_replication_lag": f"{int(lag[:-1]) * 1000}ms"} if lag else {})
        return 204, None

    async def start(self, admin_port, client_port):
        async def greet(_, writer):
            self._clients.append(writer)
            writer.write(GREETING)

        async def serve(reader, writer):
            self._clients.append(writer)
            while request := await reader.readline():
                lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
                length = sum(int(line.split(":")[1]) for line in lines if line.startswith("content-length"))
                status, document = self.answer(
                    *request.decode().split()[:2], json.loads(await reader.readexactly(length) or "0")
                )
                body = json.dumps(document) if document else ""
                writer.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

        self._listeners = [
            await asyncio.start_server(one, "127.0.0.1", port)
            for one, port in ((serve, admin_port), (greet, client_port))
        ]

    def stop(self):
        for one in self._listeners + self._clients:
            one.close()
