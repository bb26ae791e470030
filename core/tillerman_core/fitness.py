"""How fit a proxy host is to hold the floating IP."""

from enum import Enum


class Fitness(Enum):
    """Best first."""

    FIT = "the proxy serves the newest route, and the writer can be reached"
    DRAINED = "a person has drained this host"
    NO_WRITER = "the writer cannot be reached from this host"
    UNCONFIRMED = "the route is not confirmed, or cannot be applied"
    DEAD = "the proxy does not serve"
    HANDING_OVER = "the proxy has just stopped serving"
