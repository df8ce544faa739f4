"""The two signatures: Standard Webhooks' for the body, and Sendoff's for the headers."""

import base64
import hmac
from collections.abc import Mapping

_MIN_KEY_BYTES = 24


def read_secret(secret: str) -> bytes:
    encoded = secret.strip().removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_KEY_BYTES:
        raise ValueError(
            f"the secret is not base64 of {_MIN_KEY_BYTES} bytes or more; "
            'make one with: echo "whsec_$(openssl rand -base64 32)"'
        )
    return key


def signatures(key: bytes, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
    """Both signature headers for a request, whose headers' names are in lower case."""
    id, timestamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    own = sorted(n for n in headers if n.startswith("sendoff-") and n != "sendoff-signature")
    lines = "".join(f"\n{name}:{headers[name]}" for name in own)
    lines += f"\nwebhook-id:{id}\nwebhook-timestamp:{timestamp}"
    return {
        "webhook-signature": _sign(key, _bytes(f"{id}.{timestamp}.") + body),
        "sendoff-signature": _sign(key, _bytes(lines)),
    }


def is_listed(signature: str, header: str) -> bool:
    return any(hmac.compare_digest(_bytes(signature), entry) for entry in _bytes(header).split())


def _sign(key: bytes, text: bytes) -> str:
    return "v1," + base64.b64encode(hmac.digest(key, text, "sha256")).decode()


def _bytes(text: str) -> bytes:
    # Some servers pass on a header's invalid bytes as surrogates.
    return text.encode(errors="surrogatepass")
