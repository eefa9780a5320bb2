"""Recognizes the credentials and model recordings in an agent's directory, which stay on the host."""

import re
from pathlib import Path

_HEAD_BYTES = 64 * 1024
_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(?i)\.(ssh|aws|azure|gcloud|kube|gnupg|pgpass|pypirc|git-credentials|vault-token)|[._]netrc"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|\.?credentials\.(json|csv)|kubeconfig"
    r"|.*\.(p12|pfx|jks|kdbx|ppk|tfstate)"
)
_BACKUP_SUFFIX_PATTERN = re.compile(r"(?i)(?<=.)(\.(bak|backup|old|orig)|~)$")
_RECORDING_NAME_PATTERN = re.compile(r"\w+-[0-9a-f]{20}-\d+\.json")
_DATA_SUFFIXES = {
    "",
    ".asc",
    ".cfg",
    ".cnf",
    ".conf",
    ".ini",
    ".json",
    ".key",
    ".p8",
    ".pem",
    ".properties",
    ".tfvars",
    ".toml",
    ".txt",
    ".vars",
    ".xml",
    ".yaml",
    ".yml",
}
_PRIVATE_KEY_PATTERN = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])")
_BARE_TOKEN_PATTERN = re.compile(rb"[\w+/=.-]{16,}\s*")
_SECRET_FILE_STEM_PATTERN = re.compile(
    r"(?i)(.*[-_.])?(secrets?|credentials?|token|auth|api[-_]?keys?)([-_.].*)?"
)
_SECRET_ASSIGNMENT_PATTERN = re.compile(
    rb"""(?ix)
    (?: passw(?:or)?d | secret | token | (?:api|access|secret|private)[-_]?key | auth(?:orization)? )
    ["']? [ \t]* [:=>] [ \t]* ["']? (?:bearer[ ])? (?!bearer) [\w+/][^\s"'<${]{7}
    | :// [^\s/:@]{1,200} : [^\s/@$]{1,500} @"""
)
_PACKAGE_DIRECTORIES = {"node_modules", "site-packages"}


def is_private_file(path: Path, root: Path) -> bool:
    """Return True if `path`, which is below `root`, is a recording or stores a credential.

    That is a well-known credential store, a data file with a private key, or a data file that assigns a
    literal password or token and is either hidden or named as a secret. A file that is named as a secret
    may also consist of the token alone. A backup copy is treated like its original.
    """
    parts = path.relative_to(root).parts
    if _PACKAGE_DIRECTORIES.intersection(parts):  # A package's own files are public.
        return False
    name = Path(_BACKUP_SUFFIX_PATTERN.sub("", path.name))
    if _CREDENTIAL_NAME_PATTERN.fullmatch(name.name) or _RECORDING_NAME_PATTERN.fullmatch(name.name):
        return True
    if name.suffix.lower() not in _DATA_SUFFIXES or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if b"\0" in head or head.startswith(b"#!"):  # A program.
        return False
    has_secret_name = _SECRET_FILE_STEM_PATTERN.fullmatch(name.stem)
    if has_secret_name and _BARE_TOKEN_PATTERN.fullmatch(head):
        return True
    is_sensitive = has_secret_name or any(part.startswith(".") for part in parts)
    return bool(
        _PRIVATE_KEY_PATTERN.search(head) or (is_sensitive and _SECRET_ASSIGNMENT_PATTERN.search(head))
    )


def is_private_directory(directory: Path) -> bool:
    """Return True if `directory` is a credential store, or the root of a run's recordings."""
    if _CREDENTIAL_NAME_PATTERN.fullmatch(directory.name):
        return True
    first_path = next(directory.glob("*/*/*/*/*.json"), None)
    return bool(first_path and _RECORDING_NAME_PATTERN.fullmatch(first_path.name))
