"""The one way to warn once. A warning is only ever about speed."""

import logging
import warnings

SAID: set[str] = set()
"""What has been said in this process."""


def warn_once(
    message: str, *, said: set[str] = SAID, key: str | None = None, logger: str | None = None
) -> None:
    """Warn, or log to `logger`, unless `said` already holds the `key`, by default the message."""
    if (key or message) in said:
        return
    said.add(key or message)
    if logger:
        logging.getLogger(logger).warning(message)
    else:
        warnings.warn(message, stacklevel=2)
