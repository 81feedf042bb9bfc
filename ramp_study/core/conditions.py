"""The conditions under which a GPU is measured, and their names."""

import re
from typing import Literal

import msgspec

from ramp_study.core.errors import InputError

BOOST_VARIABLE = "CUDA_DISABLE_PERF_BOOST"
NO_BOOST_MIN_DRIVER = "580.105.08"
# Windows numbers the same driver branch 580.xx to 582.xx. Linux has no 581.
_NO_BOOST_MIN_WINDOWS_DRIVER = "581.80"
_DRIVER_VERSION = re.compile(r"[0-9]{1,5}(\.[0-9]{1,5}){0,2}")
_PIN = re.compile(r"(app-clocks|locked-clocks)(?:=([1-9][0-9]{0,4}))?")

SkipReason = Literal["unsupported", "not permitted", "without effect"]


class Pin(msgspec.Struct, frozen=True):
    kind: str  # "app-clocks" or "locked-clocks"
    sm_mhz: int | None = None  # None: the highest supported clock


class Condition(msgspec.Struct, frozen=True):
    """The requested settings. A setting that is None is left as found."""

    no_boost: bool = False
    persistence: bool | None = None
    pin: Pin | None = None

    @property
    def name(self) -> str:
        parts = ["no-boost"] if self.no_boost else []
        if self.persistence is not None:
            parts.append("persistence-on" if self.persistence else "persistence-off")
        if self.pin:
            parts.append(self.pin.kind + (f"={self.pin.sm_mhz}" if self.pin.sm_mhz else ""))
        return "+".join(parts) or "default"

    @property
    def has_settings(self) -> bool:
        return self.persistence is not None or self.pin is not None


DEFAULT = Condition()
NO_BOOST = Condition(no_boost=True)
SETTINGS_MATRIX = tuple(
    Condition(persistence=persistence, pin=pin)
    for persistence in (True, False)
    for pin in (None, Pin("app-clocks"), Pin("locked-clocks"))
)


def get_no_boost_unsupported_reason(driver: str) -> str | None:
    """Return why `driver` ignores CUDA_DISABLE_PERF_BOOST, or None if it is new enough or is not a version number."""
    if not _DRIVER_VERSION.fullmatch(driver := driver.strip()):
        return None
    minimum = _NO_BOOST_MIN_WINDOWS_DRIVER if driver.startswith("581.") else NO_BOOST_MIN_DRIVER
    version, min_version = ([int(part) for part in text.split(".")] for text in (driver, minimum))
    if version >= min_version[: len(version)]:
        return None
    return (
        f"no-boost needs driver {NO_BOOST_MIN_DRIVER} or later ({_NO_BOOST_MIN_WINDOWS_DRIVER} on Windows); "
        f"driver {driver} ignores {BOOST_VARIABLE}"
    )


def parse_condition(text: str) -> Condition:
    """Return the condition that `text` names, such as "no-boost+app-clocks=1410"."""
    fields: dict[str, object] = {}
    for part in (part.strip() for part in text.lower().split("+")):
        value: object
        if part == "default":
            continue
        if part == "no-boost":
            field, value = "no_boost", True
        elif part in ("persistence-on", "persistence-off"):
            field, value = "persistence", part == "persistence-on"
        elif match := _PIN.fullmatch(part):
            field, value = "pin", Pin(match[1], int(match[2]) if match[2] else None)
        else:
            raise InputError(
                f"unknown condition {part!r}; use default, no-boost, persistence-on, persistence-off, "
                "app-clocks[=MHZ] or locked-clocks[=MHZ], joined with +"
            )
        if fields.setdefault(field, value) != value:
            raise InputError(f"condition {text!r} contradicts itself; give each as its own condition")
    return msgspec.structs.replace(DEFAULT, **fields)
