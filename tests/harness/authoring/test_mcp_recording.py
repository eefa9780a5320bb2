import asyncio
import json

import pytest

from proctor.authoring.mcp_recording import McpRecording
from proctor.tasks.parsing import document

IMAGE_BLOCK = {"type": "image", "data": "AA==", "mimeType": "image/png"}


@pytest.mark.parametrize(
    ("response", "expected_reply"),
    [
        ({"result": {"content": [{"type": "text", "text": '{"a": 1}'}]}}, {"response": {"a": 1}}),
        ({"result": {"content": [{"type": "text", "text": "[1] 007"}]}}, {"response": "[1] 007"}),
        ({"result": {"content": [IMAGE_BLOCK]}}, {"response": [IMAGE_BLOCK]}),
        ({"error": {"code": -32603, "message": "Busy"}}, {"error": {"message": "Busy"}}),
    ],
)
def test_each_result_type_converts_to_mock_reply(tmp_path, response, expected_reply):
    async def run_session():
        recording = McpRecording(tmp_path / "a.yaml", None)
        request = {"id": 1, "method": "tools/call", "params": {"name": "t"}}
        recording.record_client_message(json.dumps(request).encode(), "client")
        recording.record_server_message(b'{"id": 1, "result": {"content": []}}', "another client")
        recording.record_server_message(b'{"id": 1, "method": "ping"}', "client")
        recording.record_server_message(b"a line of logging", "client")
        recording.record_server_message(json.dumps({"id": 1} | response).encode(), "client")
        recording.close()

    asyncio.run(run_session())
    [case] = document.read_document(tmp_path / "a.yaml").value["cases"]
    assert case["tools"]["t"]["rules"] == [{"when": {"$eq": {}}} | expected_reply]
