"""Parses JSON request bodies, and refuses those that are too large."""

from collections.abc import Mapping
from typing import IO, Any

import msgspec
from rest_framework import exceptions, parsers

LARGEST = 1024 * 1024


class TooLarge(exceptions.APIException):
    status_code = 413


class StrictJSON(parsers.BaseParser):
    media_type = "application/json"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        body = stream.read(LARGEST + 1)
        if len(body) > LARGEST:
            raise TooLarge("The body is larger than 1 MB.")
        try:
            return msgspec.json.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise exceptions.ParseError(f"The body is not usable JSON: {error}") from None
