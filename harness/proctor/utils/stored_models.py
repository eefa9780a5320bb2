"""The base class, the loader and the schema-version check of the JSON files that Proctor stores."""

import codecs
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from proctor.errors import ProctorError, UsageError

SCHEMA_VERSION = 1


class StoredModel(BaseModel):
    """Base class of stored data. Validators are built on first use, to keep start-up fast."""

    model_config = ConfigDict(defer_build=True)


class _VersionHeader(StoredModel):
    schema_version: int


ModelT = TypeVar("ModelT", bound=StoredModel)


def check_schema_version(
    path: Path, version: int, max_version: int = SCHEMA_VERSION, error_type: type[ProctorError] = UsageError
) -> None:
    """Raise `error_type` if the file at `path` has a schema `version` above `max_version`."""
    if version > max_version:
        raise error_type(
            f"{path} is from a later Proctor (schema version {version}, maximum supported {max_version}); "
            "upgrade Proctor to read it"
        )


def load_stored_model(model_type: type[ModelT], path: Path) -> ModelT:
    """Load `path` as a `model_type`. Raise UsageError if it is corrupt or has a later schema version."""
    try:
        return parse_stored_model(model_type, path)
    except ValidationError as error:
        raise build_corrupt_file_error(path, error) from None


def parse_stored_model(model_type: type[ModelT], path: Path) -> ModelT:
    """Like `load_stored_model`, but raise ValidationError if the file is corrupt."""
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        model = model_type.model_validate_json(content)
    except ValidationError:
        # A file with a later schema version may fail validation without being corrupt.
        with suppress(ValidationError):
            check_schema_version(path, _VersionHeader.model_validate_json(content).schema_version)
        raise
    check_schema_version(path, getattr(model, "schema_version", 0))
    return model


def build_corrupt_file_error(
    path: Path, error: ValidationError, remedy: str = "restore it from a backup"
) -> UsageError:
    """Return an error that names `path`, the first invalid field in `error`, and `remedy`."""
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    detail = f"{location} {first_error['msg']}".strip()
    return UsageError(f"{path} is corrupt ({detail}); {remedy}")
