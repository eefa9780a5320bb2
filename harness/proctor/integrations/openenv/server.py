"""Serves OpenEnv sessions on loopback."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import WSMsgType, web
from pydantic_core import from_json, to_json

from proctor.gateway.http import build_error_response, build_json_response
from proctor.gateway.loopback import listen_on_loopback
from proctor.gateway.quotas import MAX_REQUEST_BYTES
from proctor.integrations.openenv.rpc import handle_rpc_request
from proctor.integrations.openenv.session import (
    MAX_SESSIONS,
    JsonObject,
    OpenEnvError,
    OpenEnvSession,
    SessionPool,
)


async def serve_openenv(pool: SessionPool, port: int, announce: Callable[[str], None]) -> None:
    """Serve `pool` at `port` until cancelled. `announce` receives the base URL once the server listens."""
    _raise_open_file_limit()
    async with listen_on_loopback(partial(handle_request, pool), port) as base_url:
        announce(base_url)
        await asyncio.Event().wait()


async def handle_request(pool: SessionPool, request: web.BaseRequest) -> web.StreamResponse:
    match request.path:
        case "/ws":
            return await _serve_socket(pool, request)
        case "/mcp":
            try:
                rpc_request = _parse_object(await request.clone(client_max_size=MAX_REQUEST_BYTES).read())
            except OpenEnvError as error:
                return build_error_response("BadRequest", str(error), 400)
            return build_json_response(await handle_rpc_request(rpc_request, pool, None))
        case "/health":
            return build_json_response({"status": "healthy"})
        case "/metadata":
            return build_json_response({"name": "proctor", "description": "Proctor tasks as episodes."})
        case "/tasks":
            return build_json_response({"tasks": list(pool.catalog.task_by_key)})
    return build_error_response("NotFound", f"{request.path!r:.200} is not /ws, /mcp or /tasks.", 404)


async def _serve_socket(pool: SessionPool, request: web.BaseRequest) -> web.WebSocketResponse:
    """Serve the session that the query's `session_id` names, or a new one. It ends with the socket."""
    # A compressor for each connection would take more memory than its episode.
    socket = web.WebSocketResponse(compress=False, max_msg_size=MAX_REQUEST_BYTES)
    await socket.prepare(request)
    try:
        session_id = request.query.get("session_id")
        session = pool.get_session(session_id) if session_id else pool.create_session()
        session.has_socket = True
        try:
            await _exchange_messages(socket, pool, session)
        finally:
            await asyncio.shield(pool.close_session(session))
    except OpenEnvError as error:
        await _send_reply(socket, _build_error_reply(error))
    await socket.close()
    return socket


async def _exchange_messages(
    socket: web.WebSocketResponse, pool: SessionPool, session: OpenEnvSession
) -> None:
    """Answer messages until the client closes. Raise OpenEnvError when `session` expires."""
    while session.remaining_sec > 0:
        try:
            # The timeout of `receive` itself restarts at each ping, which clients send while idle.
            async with asyncio.timeout(session.remaining_sec):
                frame = await socket.receive()
        except TimeoutError:
            continue  # The client may have used the session over HTTP meanwhile.
        if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            return
        try:
            message = _parse_object(frame.data)
            data = message.get("data") or {}
            if not isinstance(data, dict):
                raise OpenEnvError("VALIDATION_ERROR", f"`data` must be an object, got {data!r:.200}")
            if message.get("type") == "close":
                return
            if message.get("type") == "mcp":
                reply = {"type": "mcp", "data": await handle_rpc_request(data, pool, session)}
            else:
                reply = await session.handle_message(message.get("type"), data)
        except OpenEnvError as error:
            reply = _build_error_reply(error)
        await _send_reply(socket, reply)
    raise OpenEnvError("SESSION_ERROR", f"the session {session.id} was idle and has expired; connect again")


def _parse_object(text: str | bytes) -> JsonObject:
    try:
        message = from_json(text)
    except ValueError as error:
        raise OpenEnvError("INVALID_JSON", f"the message is not JSON: {error}") from None
    if not isinstance(message, dict):
        raise OpenEnvError("VALIDATION_ERROR", f"a message must be an object, got {message!r:.200}")
    return message


def _build_error_reply(error: OpenEnvError) -> JsonObject:
    return {"type": "error", "data": {"message": str(error), "code": error.code}}


async def _send_reply(socket: web.WebSocketResponse, reply: JsonObject) -> None:
    with suppress(ConnectionError):  # The next `receive` reports that the client has gone.
        await socket.send_frame(to_json(reply), WSMsgType.TEXT)


def _raise_open_file_limit() -> None:
    """Allow one descriptor for each session, as far as the hard limit permits."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = 2 * MAX_SESSIONS
    if hard_limit != resource.RLIM_INFINITY:
        required_limit = min(required_limit, hard_limit)
    if 0 <= soft_limit < required_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))
