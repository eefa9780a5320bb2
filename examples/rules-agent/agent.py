"""An agent with no model and no dependencies, which chooses tools and arguments by keyword heuristics.

    proctor run tasks/support.yaml --agent-cmd 'python3 /agent/agent.py' --agent-dir examples/rules-agent

It has no task-specific logic, and cannot parse dates or reason about results, so it fails some tasks.
"""

import json
import re
import sys
import time

import proctor

STOP_WORDS = {"a", "an", "and", "by", "for", "in", "is", "it", "its", "me", "of", "on", "the", "to", "with"}


def extract_keywords(text):
    return {word.removesuffix("s") for word in re.findall(r"[a-z]+", text.lower()) if word not in STOP_WORDS}


def choose_tool(request, tools):
    """Return the tool that shares the most keywords with `request`, or else a search tool, or None."""
    # Hyphenated words are resource names, which do not indicate the action.
    request_keywords = extract_keywords(re.sub(r"\w+(-\w+)+", "", request))

    def score_tool(tool):
        description = " ".join([tool["description"], *tool["parameters"].get("properties", {})])
        name_matches = request_keywords & extract_keywords(tool["name"])
        description_matches = request_keywords & extract_keywords(description)
        return 2 * len(name_matches) + len(description_matches)

    best_tool = max(tools, key=score_tool, default=None)
    if best_tool and score_tool(best_tool) > 0:
        return best_tool
    return next((tool for tool in tools if "search" in tool["name"]), None)


def build_arguments(request, tool, prompt):
    """Fill each required parameter of `tool` with a number or hyphenated name from `request` or `prompt`."""
    schema = tool["parameters"]
    arguments = {}
    for name in schema.get("required", []):
        is_numeric = schema["properties"][name].get("type") in ("integer", "number")
        pattern = r"(?<![\w-])\d+\b" if is_numeric else r"\w+(?:-\w+)+|\d+"
        if name == "query":
            arguments[name] = request
        elif match := re.search(pattern, request) or re.search(pattern, prompt):
            arguments[name] = int(match[0]) if is_numeric else match[0]
    return arguments


def call_with_retries(tool_name, arguments, max_retries=2):
    """Call the tool, and retry up to `max_retries` times after a rate limit error."""
    try:
        return proctor.call(tool_name, arguments)
    except proctor.ToolError as error:
        if error.status != 429 or max_retries == 0:
            raise
        time.sleep(error.retry_after or 1)
        return call_with_retries(tool_name, arguments, max_retries - 1)


def fetch_pages(tool_name, arguments):
    """Return the tool's results, following `next_cursor` to the last page."""
    pages = [call_with_retries(tool_name, arguments)]
    while isinstance(pages[-1], dict) and pages[-1].get("next_cursor"):
        pages.append(call_with_retries(tool_name, arguments | {"cursor": pages[-1]["next_cursor"]}))
    return pages


def find_records(value):
    """Return the objects in `value` that contain no nested objects."""
    if isinstance(value, list):
        return [record for item in value for record in find_records(item)]
    if isinstance(value, dict):
        return find_records(list(value.values())) or [value]
    return []


def handle_request(request, tools, prompt):
    tool = choose_tool(request, tools)
    if not tool:
        return "I have no tool for that."
    try:
        pages = fetch_pages(tool["name"], build_arguments(request, tool, prompt))
    except proctor.ToolError as error:
        return f"{tool['name']} failed with {error}"
    keywords = extract_keywords(request)
    relevant_records = [
        record for record in find_records(pages) if keywords & extract_keywords(str(list(record.values())))
    ]
    return f"{tool['name']} gave {json.dumps(relevant_records or pages)}"


def main():
    prompt = sys.stdin.read()
    tools = proctor.tools()
    for request in re.split(r"\bthen\b", prompt):
        print(handle_request(request, tools, prompt))


if __name__ == "__main__":
    main()
