"""What the routes depend on: who is calling, and about which cluster and server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header
from starlette.requests import HTTPConnection

from tillerman_controller.api.problems import Problem
from tillerman_controller.api.tokens import holder_of
from tillerman_controller.cluster import Cluster
from tillerman_controller.store.interface import Store
from tillerman_core.settings.controller import TokenSettings


@dataclass(frozen=True)
class Context:
    clusters: Mapping[str, Cluster]
    store: Store
    tokens: Sequence[TokenSettings]


async def _context(connection: HTTPConnection) -> Context:
    context: Context = connection.app.state.context
    return context


TheContext = Annotated[Context, Depends(_context)]


async def reader(context: TheContext, authorization: Annotated[str | None, Header()] = None) -> None:
    holder_of(context.tokens, authorization, "viewer", "operator")


async def operator(context: TheContext, authorization: Annotated[str | None, Header()] = None) -> str:
    return holder_of(context.tokens, authorization, "operator").name


async def _cluster(context: TheContext, name: str) -> Cluster:
    if name not in context.clusters:
        raise Problem(404, "unknown_cluster", f"there is no cluster {name!r}; there are: {', '.join(context.clusters)}")
    return context.clusters[name]


TheCluster = Annotated[Cluster, Depends(_cluster)]


async def _server(cluster: TheCluster, server: str) -> str:
    if server not in cluster.settings.servers:
        servers = ", ".join(cluster.settings.servers)
        raise Problem(404, "unknown_server", f"{cluster.name} has no server {server!r}; its servers are {servers}")
    return server


TheServer = Annotated[str, Depends(_server)]
By = Annotated[str, Depends(operator)]
