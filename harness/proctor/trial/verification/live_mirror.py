"""Decides which files are mirrored between a verifier's sandbox and the agent's running processes."""

import asyncio
import posixpath
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from proctor.errors import SandboxError
from proctor.guest.files import is_within
from proctor.sandbox.base import Sandbox
from proctor.trial.verification.file_transfer import list_required_directories
from proctor.trial.verification.live_processes import list_unshared_paths
from proctor.trial.verification.protection import SOURCE_SUFFIXES, Change, Policy, may_be_protected
from proctor.trial.verification.python_hooks import HOOK_FILE_SUFFIXES

MAX_SPECIAL_FILES = 200
MAX_WATCHED_FILES = 1000


class LiveMirror:
    """Controls the `guest.mirror` of the verifier's `sandbox`, to which the agent made `changes`.

    The agent chooses what it opens and writes, so nothing that could be a program or hook is mirrored.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        changes: Sequence[Change],
        policy: Policy,
        start_time: float,
        is_writable: bool,
    ) -> None:
        """A file of `sandbox` that changes after `start_time` is the verifier's own.

        With `is_writable`, the tests' changes to the agent's files apply in the agent's sandbox too.
        """
        assert sandbox.process_peer
        self._sandbox = sandbox
        self._peer = sandbox.process_peer
        self._changes = changes
        self._changed_paths = {change.path for change in changes}
        self._accepted_paths: set[str] = set()
        self._policy = policy
        self._start_time = start_time
        self._is_writable = is_writable
        self._required_directories = {"/", *list_required_directories(policy.workdir, policy.reserved_paths)}
        self._unshared_paths = [
            *list_unshared_paths(policy.workdir, policy.toolchain, policy.reserved_paths),
            *policy.script.venv_directories,
        ]

    async def connect_sandboxes(self, has_same_network: bool) -> None:
        """Give the verifier's supervisor access to the agent's sandbox."""
        address, token = secrets.token_hex(), secrets.token_hex() if has_same_network else None
        await self._sandbox.connection.send_request("listen_for_agent", address=address)
        if token:
            await self._peer.sandbox.connection.send_request("serve_verifier", address=address, token=token)
        await self._sandbox.connection.send_request("accept_agent", token=token)

    @asynccontextmanager
    async def follow_changes(self) -> AsyncIterator[None]:
        """Mirror files while the block runs the tests."""
        await self._sandbox.connection.send_request(
            "start_mirror",
            start_time=self._start_time,
            is_writable=self._is_writable,
            can_pause=not self._policy.script.may_run("timeout"),
            excluded_paths=[*self._unshared_paths, *self._peer.directories],
            hidden_paths=self._policy.reserved_paths,
        )
        paths = await self._select_data_files(dict.fromkeys(await self._list_initial_paths(), False))
        await self._sandbox.connection.send_request(
            "attach_mounts",
            staging_paths=self._peer.files,
            accepted_paths=[path for path in paths if path in self._peer.files],
        )
        await self._sandbox.modify_paths("mirror_paths", paths)
        await self._sandbox.modify_paths("record_links", self._list_changed_paths("link"))
        decision_task = asyncio.create_task(self._decide_on_changes())
        try:
            yield
        finally:
            decision_task.cancel()

    async def list_updated_paths(self) -> set[str]:
        """Return the paths that the agent's processes changed or held during the tests, and their parents."""
        paths = await self._sandbox.run_query("updated_paths")
        return {*paths, *map(posixpath.dirname, paths)}

    def _list_changed_paths(self, kind: str) -> list[str]:
        return [change.path for change in self._changes if change.kind == kind]

    async def _list_initial_paths(self) -> list[str]:
        """Return the files that are in use, and those nearest to `/` of the others that the agent changed."""
        special_paths = self._list_changed_paths("other")[:MAX_SPECIAL_FILES]
        live_paths = await self._sandbox.run_query("live_paths", paths=special_paths)
        paths = [path for path in self._list_changed_paths("file") if self._may_be_data(path, "file")]
        paths.sort(key=lambda path: path.count("/"))
        return [*live_paths[:MAX_WATCHED_FILES], *paths[:MAX_WATCHED_FILES]]

    async def _decide_on_changes(self) -> None:
        paths: list[str] = []
        with suppress(SandboxError):  # The tests' own request reports a lost connection.
            while True:
                reply = await self._sandbox.connection.send_request(
                    "wait_for_live_changes", accepted_paths=paths
                )
                paths = await self._select_data_files(reply["paths"])

    async def _select_data_files(self, is_symlink_by_path: Mapping[str, bool]) -> list[str]:
        """Return the paths that may be mirrored. The values say whether the agent has a symlink there."""
        copies = await self._sandbox.query_paths("descriptions", is_symlink_by_path, with_digest=False)
        paths = []
        for path, is_symlink in is_symlink_by_path.items():
            # The copy of a path that was accepted before is the agent's, not the image's.
            copy_kind, is_program, _ = (path not in self._accepted_paths and copies.get(path)) or (
                "",
                False,
                "",
            )
            is_image_link = copy_kind == "link" and path not in self._changed_paths
            if is_program or (is_image_link and not self._policy.is_in_workdir(path)):
                continue
            if self._may_be_data(path, "link" if is_symlink or copy_kind == "link" else "file"):
                paths.append(path)
        self._accepted_paths.update(paths)
        return paths

    def _may_be_data(self, path: str, kind: str) -> bool:
        return (
            (path in self._changed_paths or not is_within(path, self._unshared_paths))
            and path not in self._required_directories
            and not (SOURCE_SUFFIXES.search(path) or path.endswith(HOOK_FILE_SUFFIXES))
            and not may_be_protected(Change(path, kind, is_new=True), self._policy, ())
            and not is_within(path, self._peer.directories)
        )
