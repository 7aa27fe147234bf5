"""Tells credentials from ordinary settings, by their names and by their values."""

import re
from collections.abc import Sequence
from functools import lru_cache

SHORTEST_SECRET = 8  # Hiding every "1" would ruin a log, and protect nothing.

# These match a name in the form API_KEY_JUDGE.
_PASSWORD_NAME = re.compile(r"(PASS(WORD|WD|PHRASE)S?|(DB|DATABASE|USER|ADMIN|PROXY|SMTP)_?(PASS|PWD))$")
_SECRET_NAME = re.compile(
    r"((API|ACCESS|SECRET|PRIVATE)_?KEYS?|(API|ACCESS|AUTH|BEARER|HF)_?TOKENS?|PASSWORD)(_|$)"
    r"|(SECRETS?|CREDENTIALS?|AUTHORIZATION|BEARER)$"
)
# `answer_key`, `stop_token` and `first_pass` hold no secret, so under these names the value decides.
_AMBIGUOUS_NAME = re.compile(r"(KEYS?|TOKENS?|(^|_)(AUTH|PASS|PWD|SECRETS?|CREDENTIALS?))(_|$)")
_ABOUT_A_SECRET = re.compile(r"_(ENV|VAR|VARIABLE|NAME|FILE|PATH|DIR|SOCK|URL|HEADER|MODE|TYPE|PATTERN)$")
_SECRET_VARIABLE = re.compile(r"(TOKEN|(^|_|API)KEY|SECRET|PASSWORD|PASSWD)$")

_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
_VENDOR_KEY = re.compile(
    r"(?<![\w-])(?:sk[-_]|hf_|gsk_|xai-|gh[pousr]_|glpat-|xox[abp]-|AIza|AKIA)[\w-]{12,}"
)
_HEADER_VALUE = re.compile(r"\b(?:Bearer|Basic) +([\w.~+/=-]{8,})", re.IGNORECASE)
_FLAG = re.compile(r"""(?<![\w-])--([\w-]{1,64}) +["']?(?=([^\s"']{8,1024}))""")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,64})["']? ?[=:] ?["']?(?=([^\s"'&;,]{8,1024}))""")


def looks_random(text: str) -> bool:
    """A generated key switches between digits, capitals and small letters far more often than words do."""
    if len(text) < 12 or re.search(r"\s", text):
        return False
    pieces, runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", text), re.findall(r"[A-Za-z0-9]+", text)
    return len(pieces) - len(runs) >= max(4, len(text) / 6)


def is_secret_option(keys: Sequence[str], text: str) -> bool:
    """`keys` lead to the option, so all that `api_keys: {openai: ...}` holds is a secret."""
    names = _names(keys)
    if any(map(_PASSWORD_NAME.search, names)):
        return True
    return len(text) >= SHORTEST_SECRET and any(map(_SECRET_NAME.search, names))


def may_be_secret_option(keys: Sequence[str], text: str) -> bool:
    names = _names(keys)
    if names[-1:] in (["TOKEN"], ["AUTH"]):  # Unqualified, these seldom mean anything else.
        return len(text) >= 12 and not text.startswith(("<", "["))
    return any(map(_AMBIGUOUS_NAME.search, names)) and looks_random(text)


def embedded_secrets(text: str) -> list[str]:
    """Finds credentials in a URL, header, JSON, connection string or command, and vendors' keys anywhere."""
    found = [*_HEADER_VALUE.findall(text), *_VENDOR_KEY.findall(text)]
    for name, value in _ASSIGNMENT.findall(text) + _FLAG.findall(text):
        if is_secret_option([name], value) or may_be_secret_option([name], value):
            found.append(value)
    # Prose such as "Basic arithmetic" and names such as `hf_transformers` have one case and no digit.
    return _URL_PASSWORD.findall(text) + [each for each in found if re.search(r"[0-9]|[a-z][A-Z]", each)]


@lru_cache(maxsize=4096)  # Each redaction reads the whole environment.
def secrets_in_variable(name: str, value: str) -> tuple[str, ...]:
    if _SECRET_VARIABLE.search(name.upper()):
        return (value,)
    parts = [value, *value.split(",")]  # JUDGE_KEYS may list several.
    named = [each for each in parts if is_secret_option([name], each) or may_be_secret_option([name], each)]
    return (*(each for each in named if not each.startswith("/")), *embedded_secrets(value))


def _names(keys: Sequence[str]) -> list[str]:
    """Spells `apiKey-2` as API_KEY. Under `api_key_file` and its like, no name counts."""
    spelt = (re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).upper().rstrip("_0123456789") for key in keys)
    names = [name for name in spelt if name]
    return [] if names and _ABOUT_A_SECRET.search(names[-1]) else names
