"""A tool loop on the `openai` package, with the model and temperature that its author once chose."""

import json

import loopback
import openai

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}}]


def solve(problem, endpoint):
    messages = [{"role": "user", "content": problem.prompt}]
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        while True:
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS, temperature=0)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return loopback.graded(message.content, len(messages))
            for call in message.tool_calls:
                total = sum(json.loads(call.function.arguments).values())
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
