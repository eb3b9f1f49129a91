"""What one server takes on. Together these bound its memory."""

import math
from dataclasses import dataclass

from regraft.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_megabytes: float = 32  # of a request
    max_megapixels: float = 64
    max_queue: int = 128  # requests between their first byte and their answer
    upload_seconds: float = 60  # so that a stalled client gives up its place

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise SettingsError(
                    f"--{name.replace('_', '-')} {value}: not a limit. Give a number above 0."
                )
