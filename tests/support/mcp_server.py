"""An MCP server over standard input and output, with one tool for agents to defer."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"wood": {"type": "string"}}, "required": ["wood"]}
TOOL = {"name": "count_oaks", "description": "Counts every oak in a wood.", "inputSchema": SCHEMA}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        version = (request.get("params") or {}).get("protocolVersion")
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "forest", "version": "1"}}
        results = {
            "initialize": {"protocolVersion": version, **about},
            "tools/list": {"tools": [TOOL | {"annotations": {"readOnlyHint": True}}]},
            "tools/call": {"content": [{"type": "text", "text": "417 oaks"}]},
        }
        reply = {"error": {"code": -32601, "message": "No such method"}}
        if request.get("method") in results:
            reply = {"result": results[request["method"]]}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
