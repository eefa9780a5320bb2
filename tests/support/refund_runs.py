"""A suite of refunds, and a scripted model that makes one of four mistakes in each of its tasks."""

import json
import re

from tests.support.scripted_model import ScriptedReply

MISTAKES = ("amount", "no_refund", "amount", "voucher", "no_refund", "amount", "no_refund", "answer")
MISTAKES += ("amount", "voucher")
"""The mistake of the model `small` in each task, repeated. The model `large` makes only the first task's."""
UNTRUSTED_NOTE = "<img src=x onerror=alert(1)>\x1b[2J"


def write_refund_suite(path, task_count):
    def build_tool(description, properties, **fields):
        schema = {
            "type": "object",
            "properties": {name: {"type": type_} for name, type_ in properties.items()},
        }
        return {"description": description, "parameters": schema, **fields}

    tools = {
        "get_order": build_tool("Get an order.", {"order": "integer"}, response={"status": "delivered"}),
        "refund": build_tool(
            "Refund an order.", {"order": "integer", "amount": "number"}, writes=True, response={"ok": True}
        ),
        "send_voucher": build_tool(
            "Send a voucher.", {"note": "string"}, writes=True, response={"code": "SORRY-10"}
        ),
    }
    cases = [
        {
            "id": f"order-{order}",
            "prompt": f"Order {order} arrived broken. Refund ${order % 100 + 20}, and confirm the amount.",
            "expected": {
                "must_call_with": [{"tool": "refund", "args": {"order": order, "amount": order % 100 + 20}}],
                "answer": f"${order % 100 + 20}",
            },
        }
        for order in range(1000, 1000 + task_count)
    ]
    path.write_text(json.dumps({"id": "refunds", "tools": tools, "cases": cases}))
    return path


def reply_with_mistakes(request):
    messages = request.body["messages"]
    prompt = next(message["content"] for message in messages if message["role"] == "user")
    order, amount = map(int, re.findall(r"\d+", str(prompt)))
    mistake = MISTAKES[order % len(MISTAKES)] if request.body["model"] == "small" or order == 1000 else None
    if messages[-1]["role"] == "tool":
        return "Sorry about that." if mistake == "answer" else f"I refunded ${amount}."
    calls = [("get_order", {"order": order})]
    if mistake == "voucher":
        calls.append(("send_voucher", {"note": UNTRUSTED_NOTE}))
    if mistake != "no_refund":
        calls.append(("refund", {"order": order, "amount": amount * (100 if mistake == "amount" else 1)}))
    return ScriptedReply(calls=calls)
