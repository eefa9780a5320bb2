"""The JSON-RPC methods with which OpenEnv's `MCPToolClient` lists and calls tools."""

from proctor.integrations.openenv.session import JsonObject, OpenEnvError, OpenEnvSession, SessionPool

_SERVER_ERROR = -32000


async def handle_rpc_request(
    request: JsonObject, pool: SessionPool, session: OpenEnvSession | None
) -> JsonObject:
    """Return the response to `request`. Without `session`, the request's `session_id` selects one."""
    response = {"jsonrpc": "2.0", "id": request.get("id")}
    parameters = request.get("params")
    try:
        result = await _call_method(
            request.get("method"), parameters if isinstance(parameters, dict) else {}, pool, session
        )
    except OpenEnvError as error:
        return response | {"error": {"code": _SERVER_ERROR, "message": str(error)}}
    return response | {"result": result}


async def _call_method(
    method: object, parameters: JsonObject, pool: SessionPool, session: OpenEnvSession | None
) -> JsonObject:
    if method == "openenv/session/create":
        return {"session_id": pool.create_session().id}
    session = session or pool.get_session(parameters.get("session_id"))
    if method == "openenv/session/close":
        await pool.close_session(session)
        return {"session_id": session.id, "closed": True}
    if method == "tools/list":
        return {"tools": session.list_tools()}
    if method != "tools/call":
        raise OpenEnvError("UNKNOWN_TYPE", f"`method` is {method!r:.200}; use tools/list or tools/call")
    action = {
        "type": "call_tool",
        "tool_name": parameters.get("name", ""),
        "arguments": parameters.get("arguments"),
    }
    step_result = await session.execute_action(action)
    observation = step_result["observation"]
    if step_result["done"]:
        return {"data": {"reward": step_result["reward"], "done": True}}
    if observation.get("error"):
        raise OpenEnvError("EXECUTION_ERROR", observation["error"]["message"])
    return dict(observation["result"])
