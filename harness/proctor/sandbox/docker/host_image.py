"""A fallback default image built from this machine's Python and shell, for an engine with no registry."""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from proctor.guest import assemble
from proctor.sandbox.base import DEFAULT_PATH
from proctor.sandbox.cache import compute_cache_key

CAN_BUILD_HOST_IMAGE = sys.platform == "linux"
HOST_IMAGE_REPOSITORY = "proctor-host"
CA_BUNDLE_PATH = "etc/ssl/certs/ca-certificates.crt"
DIRECTORIES = (
    "app",
    "etc/ssl/certs",
    "home",
    "root",
    "run",
    "tmp",
    "usr/bin",
    "usr/lib",
    "usr/local/bin",
    "var",
)
SYMLINKS = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib", "usr/lib64": "lib"}
"""The dynamic loader of every distribution searches one of these library directories."""
PROGRAMS = """
    awk base64 basename bash cat chmod chown cksum cmp comm cp curl cut date dd df diff dirname du echo env
    expr false find fold grep gzip head hostname id install join jq kill ldd ln ls md5sum mkdir mkfifo mktemp
    mv nl nohup nproc od paste pgrep pkill printenv printf ps pwd readlink realpath rm rmdir sed seq setsid sh
    sha1sum sha256sum shuf sleep sort split stat stty sync tac tail tar tee test timeout touch tr true
    truncate uname uniq wc which whoami xargs yes [
"""
# Prebuilt programs and wheels assume that every Linux system has these.
BASELINE_LIBRARIES = """
    libdl.so.2 libgcc_s.so.1 libm.so.6 libpthread.so.0 libresolv.so.2 librt.so.1 libstdc++.so.6 libutil.so.1
"""


def get_host_image_name() -> str:
    return (
        f"{HOST_IMAGE_REPOSITORY}:{compute_cache_key(sys.version, DIRECTORIES, PROGRAMS, BASELINE_LIBRARIES)}"
    )


def set_root_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make root the owner of `member`. This is a `filter` for `TarFile.add`."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def create_host_image(api: Any, name: str) -> None:
    """Build the root file system, and import it into the engine as `name`, which is `repository:tag`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory, "root")
        archive_path = Path(temp_directory, "root.tar")
        _build_root_filesystem(root)
        with tarfile.open(archive_path, "w") as archive:
            archive.add(root, ".", filter=set_root_owner)
        instructions = [f"ENV PATH={DEFAULT_PATH}", "ENV LANG=C.UTF-8", "WORKDIR /app"]
        if (root / CA_BUNDLE_PATH).exists():
            instructions += [f"ENV PIP_CERT=/{CA_BUNDLE_PATH}", f"ENV SSL_CERT_FILE=/{CA_BUNDLE_PATH}"]
        api.import_image_from_file(str(archive_path), *name.split(":"), changes=instructions)


def _build_root_filesystem(root: Path) -> None:
    for directory in DIRECTORIES:
        (root / directory).mkdir(parents=True)
    for link, target in SYMLINKS.items():
        (root / link).symlink_to(target)
    libraries = _copy_programs(root / "usr/bin") | assemble.copy_python(root / "usr/local", "python3")
    _copy_libraries(libraries, root / "usr/lib")
    (root / "usr/local/bin/python").symlink_to("python3")
    assemble.write_wrapper_script(root / "usr/local/bin/pip", ["python3", "-m", "pip"])
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    if Path("/", CA_BUNDLE_PATH).exists():
        shutil.copy(Path("/", CA_BUNDLE_PATH), root / CA_BUNDLE_PATH)
    assemble.make_tree_readable(root)
    (root / "tmp").chmod(0o1777)


def _copy_programs(bin_directory: Path) -> dict[str, Path]:
    """Copy those of PROGRAMS that the host has. Return the shared libraries that they need."""
    program_paths = []
    for name in PROGRAMS.split():
        if path := shutil.which(name, path=DEFAULT_PATH):
            shutil.copy(path, bin_directory / name)
            program_paths.append(Path(path))
    return assemble.find_shared_libraries(program_paths)


def _copy_libraries(libraries: dict[str, Path], library_directory: Path) -> None:
    """Copy `libraries`, and those of BASELINE_LIBRARIES that are in the same directory as the C library."""
    libc_directory = next(
        path.parent for name, path in libraries.items() if name.startswith(("libc.", "/lib/ld-musl"))
    )
    baseline_paths = [libc_directory / name for name in BASELINE_LIBRARIES.split()]
    baseline_libraries = {path.name: path for path in baseline_paths if path.exists()}
    for name, path in (libraries | baseline_libraries).items():
        shutil.copy(path, library_directory / os.path.basename(name))
