"""A tool-calling loop on the `openai` SDK, which finds the gateway through OPENAI_BASE_URL."""

import json
import os
import sys

from openai import OpenAI, omit

import proctor

MAX_TURNS = 20

client = OpenAI()
task = proctor.task()
tools = [{"type": "function", "function": tool} for tool in proctor.tools()]
instructions = [task["system"]] if task["system"] else []
if task["now"]:
    instructions.append(f"It is now {task['now']}.")
messages = [
    {"role": "system", "content": "\n".join(instructions) or "Be helpful."},
    *task["messages"],
    {"role": "user", "content": task["prompt"]},
]

for _ in range(MAX_TURNS):
    reply = client.chat.completions.create(
        model=os.environ["PROCTOR_MODEL"], messages=messages, tools=tools or omit
    )
    message = reply.choices[0].message
    messages.append(message)
    if not message.tool_calls:
        print(message.content or "")
        break
    for call in message.tool_calls:
        try:
            result = proctor.call(call.function.name, json.loads(call.function.arguments))
        except (proctor.ToolError, ValueError) as error:
            result = {"error": str(error)}
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
else:
    sys.exit(f"the model gave no answer within {MAX_TURNS} turns")
