"""Who is calling."""

import hmac
from collections.abc import Sequence

from tillerman_controller.api.problems import Problem
from tillerman_core.settings.controller import Role, TokenSettings


def holder_of(tokens: Sequence[TokenSettings], authorization: str | None, *roles: Role) -> TokenSettings:
    scheme, _, given = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not given.strip():
        raise Problem(401, "token_missing", "send a token, as the header `Authorization: Bearer TOKEN`")
    for entry in tokens:
        if hmac.compare_digest(given.strip().encode(), entry.token.get_secret_value().encode()):
            if entry.role not in roles:
                raise Problem(403, "role_forbids", f"this needs a token of role {' or '.join(roles)}")
            return entry
    raise Problem(401, "token_unknown", "the token is not one of the controller's api.tokens")
