"""Tells a request that only reads from one that may publish. What isn't known to read is taken to publish."""

import os
import re
from urllib.parse import urlsplit

ALLOWED = "STALLWATCH_ALLOW_POST"  # the starts of URLs that the user knows to only read, with spaces between them
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")
# Some downloads begin with a POST, to log in or to ask for a file's address, and a cloud's credentials come by a PUT.
_READS = re.compile(
    r"\b(tokens?|o?auth\d*|authenticate|authorize|login|signin|credentials|assumerole\w*"
    r"|downloads?|get|list|search|query|lookup|resolve|fetch|paths info|upload pack|objects batch)\b"
)
_WRITES = re.compile(r"\b(create|commit|preupload|upload(?! pack)|put|set|update|delete|log|push|write|tag|branch)\b")
_CREDENTIAL_HOSTS = re.compile(r"sts\.([\w-]+\.)?(amazonaws|googleapis)\.com")


def publishes(method: str, url: str) -> bool:
    if method.upper() in _SAFE_METHODS or url.startswith(tuple(os.environ.get(ALLOWED, "").split())):
        return False
    parts = urlsplit(url)
    if method.upper() != "POST":
        return not (method.upper() == "PUT" and parts.path == "/latest/api/token")
    # Names of repositories and files come earlier in a path, and may hold any word.
    last_two = " ".join(parts.path.strip("/").split("/")[-2:])
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", last_two).lower()
    is_an_upload = re.search(r"\bupload", parts.query, re.IGNORECASE)  # an object store's, whose path is only a name
    reads = _READS.search(words) or _CREDENTIAL_HOSTS.fullmatch(parts.hostname or "")
    return bool(is_an_upload or _WRITES.search(words) or not reads)


def described(method: str, url: str) -> str:
    """Only its host is named, as a webhook's path is a secret."""
    return f"a {method.upper()} to {urlsplit(url).netloc.rpartition('@')[2]}"
