"""Runs that start on a signed request. A delivery's id is its run's id, so none fires twice."""

from __future__ import annotations

import base64
import hashlib
import hmac
import time
from collections.abc import Callable, Mapping
from typing import Any

from crewgraph.engine.context import as_node
from crewgraph.errors import UsageError

TOLERANCE = 300
"""Seconds by which a signed timestamp may be off."""


class Webhook:
    """Listens at `/hooks/{name}`, for GitHub's signatures or those of Standard Webhooks.

    Args:
        when: Takes the JSON body, and says whether it should start a run.
        input: Makes the run's input from the body. By default, the body is the input.
    """

    def __init__(
        self,
        name: str,
        node: Any,
        *,
        secret: str,
        when: Callable[[Any], object] = lambda body: True,
        input: Callable[[Any], Any] = lambda body: body,
    ) -> None:
        if not secret or not isinstance(secret, str):
            raise UsageError(f"the webhook {name!r} needs a secret, so that only its sender can start runs.")
        self.name, self.node, self.when, self.input, self._secret = name, as_node(node), when, input, secret

    def delivery(self, headers: Mapping[str, str], body: bytes) -> str | None:
        """The delivery's id, or None if it is not properly signed."""
        secret = self._secret.encode()
        if "webhook-signature" not in headers:
            expected = f"sha256={hmac.new(secret, body, 'sha256').hexdigest()}"
            signed = hmac.compare_digest(expected.encode(), headers.get("x-hub-signature-256", "").encode())
            return hashlib.sha256(body).hexdigest()[:32] if signed else None  # GitHub signs only the body, not its id
        id, stamp = headers.get("webhook-id"), headers.get("webhook-timestamp", "")
        key = base64.b64decode(secret[6:] + b"==") if secret.startswith(b"whsec_") else secret
        mark = b"v1," + base64.b64encode(hmac.digest(key, f"{id}.{stamp}.".encode() + body, "sha256"))
        signed = any(hmac.compare_digest(mark, given.encode()) for given in headers["webhook-signature"].split())
        return id if signed and stamp.isdecimal() and abs(time.time() - float(stamp)) <= TOLERANCE else None
