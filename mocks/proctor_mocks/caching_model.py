"""A base class for frozen pydantic models that have a `cached_property`."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel


class CachingModel(BaseModel):
    """Discards cached values in a copy. Pydantic would keep them, although the fields may have changed."""

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copied = super().model_copy(update=update, deep=deep)
        for name in vars(copied).keys() - type(self).model_fields.keys():
            del vars(copied)[name]
        return copied
