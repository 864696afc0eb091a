"""Telling a URL from a path, and keeping credentials out of one."""

import re

from runner.errors import ConfigError

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_WITH_LOGIN = ("sftp", "ssh", "ftp", "smb", "hdfs", "abfs", "abfss", "az")  # Here the name before "@" is no secret.


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.match(text))


def refuse_credentials(key: str, url: str | None) -> None:
    """The message leaves the URL out, because logs are kept too."""
    if not (url and is_url(url)):
        return
    has_name = any(scheme not in _WITH_LOGIN for scheme in re.findall(r"(\w+)://[^/@]+@", url))
    if has_name or "?" in url or re.search(r"://[^/@]*:(?!\d+/)[^@]*@", url):
        raise ConfigError(
            f'{key}: the URL has a password, a token or a "?" part, and a run stores its config. Leave that out, and '
            "give credentials as the storage's own tools take them, such as in AWS_SECRET_ACCESS_KEY."
        )
