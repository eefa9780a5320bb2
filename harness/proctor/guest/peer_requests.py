"""The host's requests that connect a verifier's sandbox to the agent's, and that control their mirror."""

from __future__ import annotations

from .loop import EventLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .mirror_watcher import MirrorWatcher


class PeerRequests:
    """Request handlers; see `Supervisor`. Few sandboxes need them, so each imports its implementation."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._watcher: MirrorWatcher | None = None

    def attach_process_group(self, process_group: int) -> None:
        """Pause `process_group` during each update of the mirror, if there is one."""
        if self._watcher:
            self._watcher.mirror.events.attach_process_group(process_group)

    def do_listen_for_agent(self, _: int, address: str) -> Any:
        from .peer import AgentConnection

        self._agent = AgentConnection(address)
        return {}

    def do_serve_verifier(self, _: int, address: str, token: str) -> Any:
        from .peer import serve_verifier

        serve_verifier(self._loop, address, token)
        return {}

    def do_accept_agent(self, _: int, token: str | None) -> Any:
        self._agent.accept_agent(token)
        return {}

    def query_open_files(self) -> Any:
        from .live_files import find_mountable_paths

        return find_mountable_paths()

    def query_live_paths(self, paths: list[str]) -> Any:
        from .live_files import list_live_paths

        return list_live_paths(self._agent.root, paths)

    def do_start_mirror(self, _: int, **arguments: Any) -> Any:
        from .mirror import Mirror
        from .mirror_watcher import MirrorWatcher

        self._watcher = MirrorWatcher(self._loop, Mirror(self._agent, **arguments))
        return {}

    def do_attach_mounts(self, _: int, **arguments: Any) -> Any:
        assert self._watcher
        self._watcher.mirror.copies.attach_mounts(**arguments)
        return {}

    def do_mirror_paths(self, _: int, paths: list[str]) -> Any:
        assert self._watcher
        self._watcher.add_paths(paths)
        return {}

    def query_updated_paths(self) -> Any:
        assert self._watcher
        copies = self._watcher.mirror.copies
        return [path for path in copies.updated_paths if not copies.is_private(path)]

    def do_record_links(self, _: int, paths: list[str]) -> Any:
        assert self._watcher
        self._watcher.mirror.link_paths.update(paths)
        return {}

    def do_wait_for_live_changes(self, stream_id: int, accepted_paths: list[str]) -> None:
        assert self._watcher
        self._watcher.apply_decision(stream_id, accepted_paths)

    def do_detach_loaders(self, _: int, paths: list[str]) -> Any:
        from .peer import detach_loaders_from_etc

        detach_loaders_from_etc(paths)
        return {}
