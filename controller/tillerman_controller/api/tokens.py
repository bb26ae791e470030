"""Who is calling."""

import time
from collections.abc import Sequence

from starlette.requests import HTTPConnection

from tillerman_controller.api.problems import Problem
from tillerman_core.settings.controller import Role, TokenSettings, hash_of

MOST_GUESSES, LOCKED_FOR = 20, 60.0
_MOST_ADDRESSES = 10_000


class TokenCheck:
    def __init__(self, tokens: Sequence[TokenSettings]) -> None:
        # Looked up by its hash, a token shows nothing of itself in the time that this takes.
        self._by_hash = {entry.digest: entry for entry in tokens}
        # By address: when the first wrong token came, and the wrong ones since. One that is repeated is no guess.
        self._guesses: dict[str, tuple[float, set[str]]] = {}

    def holder_of(self, connection: HTTPConnection, *roles: Role) -> TokenSettings:
        scheme, _, given = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not given.strip():
            raise Problem(401, "token_missing", "send a token, as the header `Authorization: Bearer TOKEN`")
        address, digest = connection.client.host if connection.client else "", hash_of(given.strip())
        since, wrong = self._guesses.get(address, (0.0, set()))
        if time.monotonic() - since >= LOCKED_FOR or not wrong:
            since, wrong = time.monotonic(), set()
        if len(wrong) >= MOST_GUESSES:
            raise Problem(
                429, "too_many_failed_logins", f"{MOST_GUESSES} wrong tokens came from {address}; wait a minute"
            )
        if (entry := self._by_hash.get(digest)) is None:
            self._guesses.pop(address, None)
            if len(self._guesses) >= _MOST_ADDRESSES:
                del self._guesses[next(iter(self._guesses))]
            self._guesses[address] = (since, wrong | {digest})
            raise Problem(401, "token_unknown", "the token is not one of the controller's api.tokens")
        if entry.role not in roles:
            raise Problem(403, "role_forbids", f"this needs a token of role {' or '.join(roles)}")
        return entry
