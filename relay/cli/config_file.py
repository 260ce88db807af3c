"""Reading the TOML file, however an editor saved it."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from relay.errors import ConfigError

MAX_CONFIG_BYTES = 1024 * 1024


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check --config") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, so it is no config file; check --config")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply; settings are flat") from None
    except ValueError as error:
        if "\N{NO-BREAK SPACE}" in text:
            raise ConfigError(f"{path} is not TOML: {error}; retype its no-break spaces") from None
        raise ConfigError(f'{path} is not TOML: {error}; write lines like db = "app.db"') from None
