"""Making values fit to be stored or logged: Python's own types, strict JSON, and no credentials."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
SHORTEST_SECRET = 8  # a shorter value would also be found in harmless text
# These are also given to awk, so they keep to POSIX's syntax.
SECRET_NAME = "SECRET|TOKEN|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|_PWD$|(^|_)(AK|SK|PASS|AUTH|AUTHORIZATION)(_|$)|KEY(_|$)"
URL_LOGIN = "://[^/@ ]+@"
URL_SIGNATURE = "[?][^ ]*([Ss]ig|[Tt]oken)[^ ]*"


def plain(value: object) -> Any:
    """Return a value as Python's own types: no NumPy scalars, tensors, tuples or paths."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def to_json(value: object, indent: int | None = None) -> str:
    """Return JSON that strict parsers read: NaN and infinity become null."""
    try:
        return json.dumps(value, allow_nan=False, indent=indent)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def is_secret(name: str) -> bool:
    """Tell whether an environment variable's name suggests that it holds a credential."""
    return re.search(SECRET_NAME, name.upper()) is not None


def masked(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """Return a text without the values of secret variables, and without logins and signatures in its URLs."""
    secrets = [value for name, value in environment.items() if len(value) >= SHORTEST_SECRET and is_secret(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return re.sub(URL_SIGNATURE, f"?{MASK}", re.sub(URL_LOGIN, f"://{MASK}@", text))


def masked_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return environment variables with every credential masked, fit for a log."""
    return {name: MASK if is_secret(name) else masked(value, environment) for name, value in environment.items()}
