"""An MCP server without dependencies. It serves HTTP on ports 8000 and 9000, or stdio if argv has `stdio`."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

called_tools = []


def handle_message(message):
    method = message["method"]
    params = message.get("params", {})
    if method == "initialize":
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("read", "erase")]}
    elif method == "tools/call":
        called_tools.append(params["name"])
        result = {"content": [{"type": "text", "text": f"{params['name']} done"}]}
    else:
        result = {}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}) if "id" in message else ""


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_body(json.dumps({"calls": called_tools, "address": self.connection.getsockname()[0]}))

    def do_POST(self):
        self.send_body(handle_message(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def send_body(self, body):
        self.send_response(200 if body else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())


if "stdio" in sys.argv:
    for line in sys.stdin:
        print(handle_message(json.loads(line)), flush=True)
else:
    threading.Thread(target=ThreadingHTTPServer(("", 9000), RequestHandler).serve_forever).start()
    ThreadingHTTPServer(("", 8000), RequestHandler).serve_forever()
