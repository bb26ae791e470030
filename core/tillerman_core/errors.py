"""Errors whose text is written for a person, and shown without a traceback."""


class TillermanError(Exception):
    """Something failed. The message names the cause and, where there is one, the fix."""


class UsageError(TillermanError):
    """The arguments or the settings are wrong."""


class Refused(TillermanError):
    """A safety check said no. `code` is stable; `facts` go into the problem document."""

    def __init__(self, code: str, cause: str, way_on: str = "", /, **facts: str) -> None:
        super().__init__(f"{cause}. {way_on}" if way_on else cause)
        self.code = code
        self.cause = cause
        self.facts = facts


class ProxyError(TillermanError):
    """The proxy could not be reached, or rejected a command."""
