"""`proctor doctor` and `proctor clean`."""

from typing import Annotated

import typer

from proctor.utils.escaping import escape_for_terminal


def doctor() -> None:
    """Check this machine's prerequisites, and show how to fix failures."""
    from proctor.runner.doctor import run_diagnostics

    has_usable_sandbox = False
    for is_available, name, detail in run_diagnostics():
        if is_available and name in ("docker", "bubblewrap"):
            has_usable_sandbox = True
        status = "ok" if is_available else "no"
        print(escape_for_terminal(f"{status:3} {name:11} {detail}"), flush=True)
    raise typer.Exit(0 if has_usable_sandbox else 1)


def clean(
    cache: Annotated[bool, typer.Option("--cache", help="Also remove cached images and layers.")] = False,
) -> None:
    """Remove the orphaned containers of killed runs."""
    from proctor.runner.cleanup import remove_unused_resources

    for line in remove_unused_resources(cache=cache):
        print(escape_for_terminal(line), flush=True)
