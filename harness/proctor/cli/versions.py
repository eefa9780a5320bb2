"""`proctor versions`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from proctor.cli.parameters import declare_option, declare_path_argument
from proctor.errors import UsageError

SuitePathArgument = Annotated[Path, declare_path_argument("A suite file, or a directory of tasks.")]
VersionArgument = Annotated[str, Argument(help="A version's number or tag, or `latest`.")]


def save(
    path: SuitePathArgument,
    message: Annotated[str, declare_option("A description of the changes.", "TEXT", "--message", "-m")] = "",
    tag: Annotated[str | None, declare_option("A name for the version, such as v1.0.", "NAME")] = None,
) -> None:
    """Save a suite and the files that it references, if they have changed."""
    from proctor.report.terminal import print_text
    from proctor.tasks.versions import VersionStore

    version, is_new = VersionStore(path).save_version(message, tag)
    print_text(
        f"Saved {path} as version {version.name}" if is_new else f"Unchanged since version {version.name}"
    )


def list_(path: SuitePathArgument) -> None:
    """List a suite's versions, newest first."""
    from proctor.report.formatting import format_timestamp
    from proctor.report.terminal import print_table, print_text
    from proctor.tasks.versions import VersionStore

    rows = [
        [version.name, format_timestamp(version.saved_at), version.author, version.message]
        for version in reversed(VersionStore(path).list_versions())
    ]
    if rows:
        print_table([["Version", "Saved", "By", "Message"], *rows], text_column_count=4)
    elif path.exists():
        print_text(f"{path} has no saved version; create one with `proctor versions save`")
    else:
        raise UsageError(f"{path} does not exist; pass a suite file, or a directory of tasks")


def show(
    path: SuitePathArgument,
    version: VersionArgument = "latest",
    diff: Annotated[bool, Option("--diff", help="Show only the changes since that version.")] = False,
) -> None:
    """Print a version's files."""
    from proctor.report.terminal import print_text
    from proctor.tasks.versions import VersionStore

    version_store = VersionStore(path)
    selected_version = version_store.get_version(version)
    if diff:
        print_text(
            "\n".join(version_store.iter_diff_lines(selected_version))
            or f"Unchanged since version {selected_version.name}"
        )
        return
    for name, content in version_store.iter_file_contents(selected_version):
        print_text(
            f"==> {name} <==\n{content}" if len(selected_version.files) > 1 else content.removesuffix("\n")
        )


def restore(path: SuitePathArgument, version: VersionArgument) -> None:
    """Restore a version's files. Unsaved edits are first saved as a new version."""
    from proctor.report.terminal import print_text
    from proctor.tasks.versions import VersionStore

    restored_version, backup_version = VersionStore(path).restore_version(version)
    if backup_version:
        print_text(f"Your unsaved edits are now version {backup_version.number}")
    print_text(f"Restored {path} to version {restored_version.name}")
