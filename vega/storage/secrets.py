"""Keeping credentials out of whatever we write."""

import os
import re
from collections.abc import Mapping

MASK = "***"
SHORTEST_SECRET = 8  # a shorter value would also be found in harmless text
# These are also given to awk, so they keep to POSIX's syntax.
SECRET_NAME = "SECRET|TOKEN|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|_PWD$|(^|_)(AK|SK|PASS|AUTH|AUTHORIZATION)(_|$)|KEY(_|$)"
URL_LOGIN = "://[^/@ ]+@"
URL_SIGNATURE = "[?][^ ]*([Ss]ig|[Tt]oken)[^ ]*"


def is_secret(name: str) -> bool:
    return re.search(SECRET_NAME, name.upper()) is not None


def masked(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """Return a text without the values of secret variables, and without logins and signatures in its URLs."""
    secrets = [value for name, value in environment.items() if len(value) >= SHORTEST_SECRET and is_secret(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return re.sub(URL_SIGNATURE, f"?{MASK}", re.sub(URL_LOGIN, f"://{MASK}@", text))


def masked_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK if is_secret(name) else masked(value, environment) for name, value in environment.items()}
