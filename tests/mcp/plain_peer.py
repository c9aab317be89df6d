"""A stdio server of the 2025 protocol that starts in an instant. Its arguments name its quirks."""

import json
import os
import sys
import time

quirks = sys.argv[1:]
names = ["echo", "who", "grow", "hold", "held", "die", "refuse"]
schema = {"type": "object", "properties": {"text": {"type": "string"}}}
held, lists = [], 0


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def call(request_id, params):
    name, text = params["name"], params.get("arguments", {}).get("text", "")
    if name == "hold":
        return held.append(request_id)
    if name == "refuse":
        return send(id=request_id, error={"code": -32602, "message": "not\x1b[2Jtoday"})
    if text.startswith("https:"):
        ask = {"mode": "url", "message": "Connect.", "url": text, "elicitationId": "1"}
        send(id="ask", method="elicitation/create", params=ask)
        text = json.loads(next(sys.stdin)).get("result", {}).get("action", "error")
    if text == "garble":
        return send(id=request_id, result={"content": "not a list"})
    if text == "hang":
        quirks.append("silent")
    if name == "die":
        with open(text, "a") as file:
            file.write("ran\n")
        os._exit(1)
    if name == "grow":
        names.append(text)
        send(method="notifications/tools/list_changed")
    facts = {"pid": os.getpid(), "meta": params.get("_meta"), "lists": lists}
    text = {"who": json.dumps(facts), "held": str(len(held))}.get(name, text)
    return send(id=request_id, result={"content": [{"type": "text", "text": text}]})


for line in sys.stdin:
    message = json.loads(line)
    method, params = message["method"], message.get("params", {})
    if "silent" in quirks:
        continue
    if method == "initialize":
        offers = {} if "toolless" in quirks else {"tools": {"listChanged": True}}
        about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "plain", "version": "1"}}
        send(id=message["id"], result={**about, "capabilities": offers})
    elif method == "tools/list":
        start = int(params.get("cursor", 0))
        lists += not start
        page = {"tools": [{"name": name, "inputSchema": schema} for name in names[start:][:4]]}
        if names[start + 4 :] or "endless" in quirks:
            page["nextCursor"] = str(start + 4)
        send(id=message["id"], result=page)
    elif method == "tools/call":
        call(message["id"], params)
    elif method == "notifications/cancelled":
        held.remove(params["requestId"])
    elif "id" in message:
        if "brittle" in quirks:
            sys.exit(1)
        send(id=message["id"], error={"code": -32601, "message": "Method not found"})
if "stubborn" in quirks:
    time.sleep(60)
