"""The host's handling of invalid frames from a supervisor. Fuzzing found the invalid entries."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, closing

import pytest

from proctor.errors import SandboxError
from proctor.guest import wire
from proctor.sandbox.base import Image, Sandbox
from proctor.sandbox.bundle import TransferLimits
from proctor.sandbox.connection import SupervisorConnection, SupervisorDisconnectedError

STREAM_ID = 2
"""The stream id of a connection's first request."""


def encode_entry_frame(**fields):
    return wire.encode_frame(wire.ENTRY, STREAM_ID, json.dumps({"path": "/app/a"} | fields).encode())


def encode_data_frame(data):
    return wire.encode_frame(wire.DATA, STREAM_ID, data)


@asynccontextmanager
async def connect_fake_supervisor(frames):
    """Yield a sandbox whose supervisor sends `frames`."""
    host_socket, supervisor_socket = socket.socketpair()
    transport, connection = await asyncio.get_running_loop().create_connection(
        lambda: SupervisorConnection(multiplexed=False), sock=host_socket
    )
    with supervisor_socket, closing(transport):
        supervisor_socket.sendall(frames)
        yield Sandbox(connection, Image("", "/", {}), has_cgroup=False)


async def download_from_fake_supervisor(frames):
    """Download /app from a supervisor that sends `frames` and then a reply. Return the files' contents."""
    reply = wire.encode_frame(wire.REPLY, STREAM_ID, b'{"omitted_count": 0}')
    async with connect_fake_supervisor(frames + reply) as sandbox:
        limits = TransferLimits(max_file_bytes=10, max_total_bytes=10, max_entries=2)
        with closing(await sandbox.download_files(["/app"], limits)) as bundle:
            return bundle.read_contents()


def test_valid_frames_are_decoded_into_files():
    frames = encode_entry_frame() + encode_data_frame(b"text")
    assert asyncio.run(download_from_fake_supervisor(frames)) == {"/app/a": b"text"}


def test_small_frames_are_sent_in_one_write_before_eof():
    async def read_messages():
        host_socket, supervisor_socket = socket.socketpair()
        transport, connection = await asyncio.get_running_loop().create_connection(
            lambda: SupervisorConnection(multiplexed=False), sock=host_socket
        )
        with supervisor_socket, closing(transport):
            connection.send_frame(wire.DATA, STREAM_ID, b"first")
            connection.send_frame(wire.DATA, STREAM_ID, b"second")
            with pytest.raises(BlockingIOError):
                supervisor_socket.recv(1000, socket.MSG_DONTWAIT)
            connection.send_eof()
            return [supervisor_socket.recv(1000) for _ in range(2)]

    assert asyncio.run(read_messages()) == [encode_data_frame(b"first") + encode_data_frame(b"second"), b""]


def test_command_that_is_starved_for_20_times_its_timeout_is_abandoned():
    async def run_starved_command(starved_sec, reply):
        async with connect_fake_supervisor(encode_entry_frame(starved_sec=starved_sec) + reply) as sandbox:
            sandbox.is_untrusted = True
            return await sandbox.run_command(["true"], user="agent", timeout=10, stdout=print)

    reply = wire.encode_frame(
        wire.REPLY, STREAM_ID, b'{"code": 0, "timed_out": false, "exceeded_limit": null}'
    )
    assert asyncio.run(run_starved_command(199, reply)).code == 0
    with pytest.raises(SandboxError, match="the machine is overloaded"):
        asyncio.run(run_starved_command(201, b""))


INVALID_FRAMES = {
    "nul-in-path": encode_entry_frame(path="/app/\0"),
    "unhashable-kind": encode_entry_frame(kind={}),
    "size-is-string": encode_entry_frame(has_data=False, size="1"),
    "path-is-list": encode_entry_frame(path=[]),
    "path-traversal": encode_entry_frame(path="/app/../etc"),
    "data-before-entry": encode_data_frame(b"text"),
    "data-over-limit": encode_entry_frame() + encode_data_frame(bytes(11)),
    "unknown-listener": wire.encode_frame(wire.OPEN, 1, b"4"),
    "oversized-frame": wire.HEADER.pack(wire.DATA, STREAM_ID, 2**32 - 1),
}


@pytest.mark.parametrize("name", INVALID_FRAMES)
def test_invalid_frame_disconnects_the_supervisor(name):
    with pytest.raises(SupervisorDisconnectedError, match="invalid frame"):
        asyncio.run(download_from_fake_supervisor(INVALID_FRAMES[name]))
