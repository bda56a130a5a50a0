"""An MCP server on stdio with configurable faults. Usage: mcp_server.py READY_PATH [stubborn]

It writes its pid to server.pid, ignores SIGTERM, and reads no request until READY_PATH exists. With `stubborn`, it
keeps running for 60 seconds after stdin closes. The arguments of a tool call select the response:

    text      The text to return.
    variable  An environment variable to return instead of `text`, if it is set.
    times     The number of repetitions of the text.
    sleep     The delay in seconds before the response.
    fail      The value of `isError` in the result.
    error     A JSON-RPC error code to return instead of a result.
    die       If true, exit without a response.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

OBJECT_SCHEMA = {"type": "object"}
INVALID_PROPERTIES = {
    "a": {"type": "nonsense"},
    "b": {"$ref": "#/$defs/no"},
    "c": {"type": "array", "items": [{}, {}]},
    "d": {"pattern": r"^[^\0]*$", "maximum": float("inf"), "$id": "a b", "$dynamicRef": "#no"},
    "e": {"$ref": "#/parts/List<a>", "pattern": r"^\p{L}+$"},
}
TOOLS = [
    {
        "name": "peek",
        "inputSchema": OBJECT_SCHEMA,
        "outputSchema": OBJECT_SCHEMA,
        "annotations": {"readOnlyHint": True},
    },
    {"name": "post.note", "description": "Post a note.", "inputSchema": OBJECT_SCHEMA},
    {
        "name": "broken",
        "inputSchema": OBJECT_SCHEMA | {"properties": INVALID_PROPERTIES, "parts": {"List<a>": {"required": True}}},
    },
]
_SUPPORTED_METHODS = ("initialize", "tools/list", "tools/call")
_METHOD_NOT_FOUND = -32601


def build_result(request):
    """Return the `result` for a request with a supported method. The tool list has two pages."""
    parameters = request.get("params", {})
    if request["method"] == "initialize":
        return {
            "protocolVersion": parameters["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "test", "version": "1"},
        }
    if request["method"] == "tools/list":
        if parameters.get("cursor"):
            return {"tools": TOOLS[1:]}
        return {"tools": TOOLS[:1], "nextCursor": "1"}
    return _run_tool(parameters["arguments"])


def _run_tool(arguments):
    if arguments.get("die"):
        os._exit(1)
    time.sleep(arguments.get("sleep", 0))
    text = os.environ.get(arguments.get("variable", ""), arguments.get("text", "unset"))
    content = [{"type": "text", "text": text * arguments.get("times", 1)}]
    return {"content": content, "isError": arguments.get("fail", False)}


def build_response(request):
    """Return the JSON-RPC response to `request`."""
    if request["method"] in _SUPPORTED_METHODS:
        error_code = request.get("params", {}).get("arguments", {}).get("error")
    else:
        error_code = _METHOD_NOT_FOUND
    envelope = {"jsonrpc": "2.0", "id": request["id"]}
    if error_code:
        return envelope | {"error": {"code": error_code, "message": "It refused"}}
    return envelope | {"result": build_result(request)}


def main():
    """Serve requests until stdin closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path("server.pid").write_text(f"{os.getpid()}\n")
    ready_path = Path(sys.argv[1])
    while not ready_path.exists():
        time.sleep(0.02)
    print("a line that is not JSON", flush=True)
    for index, line in enumerate(sys.stdin):
        request = json.loads(line)
        if index == 0 and request["method"] != "initialize":  # Many older servers also exit in this case.
            sys.exit(f"The first request must be initialize, but it was {request['method']}.")
        if "id" in request:
            print(json.dumps(build_response(request)), flush=True)
    if "stubborn" in sys.argv:
        time.sleep(60)


if __name__ == "__main__":
    main()
