"""`--agent model`: a tool-calling loop. It runs on the host, so only its shell tool needs a sandbox."""

import asyncio
import re
from typing import Any

from proctor.agents.base import AgentContext, AgentResult
from proctor.agents.chats import CHAT_CLASSES, Chat, ToolUse, ToolUseResult
from proctor.agents.dialogue import (
    UserDialogue,
    append_server_instructions,
    build_system_prompt,
    list_prompt_messages,
)
from proctor.agents.model_settings import ModelSettings
from proctor.agents.shell_tool import SHELL_TOOL_DEFINITION, HostAgent, choose_shell_name, run_shell_tool
from proctor.gateway.outcomes import format_outcome
from proctor.gateway.session import GatewaySession
from proctor.models.client import RequestRejectedError
from proctor.models.providers import split_model_name
from proctor.models.requests import select_protocol
from proctor.models.simulated_user import ASK_USER_TOOL_NAME
from proctor.tasks.model import Task
from proctor.utils.digest import hash_value


class ModelAgent(HostAgent):
    model: str

    def __init__(self, model: str, max_turns: int, settings: ModelSettings) -> None:
        self.name = model
        self.model = model
        self.max_turns = max_turns
        self.settings = settings
        explicit_values = settings.list_explicit_values()
        self.digest = hash_value(
            [model, max_turns, explicit_values] if explicit_values else [model, max_turns]
        )

    async def run_task(self, context: AgentContext) -> AgentResult:
        try:
            async with asyncio.timeout(context.task.agent.timeout_sec):
                return await self._run_conversation(context)
        except TimeoutError:
            return context.build_timeout_result()
        except RequestRejectedError as error:  # As for a program that crashes, its calls are still graded.
            return AgentResult("", str(error))

    async def _run_conversation(self, context: AgentContext) -> AgentResult:
        """Alternate model replies with tool results or user messages, until the model gives its answer."""
        task, session = context.task, context.gateway_session
        dialogue = UserDialogue(session)
        tools = ToolDispatcher(context, has_shell=self.needs_sandbox(task))
        chat = self._create_chat(session, task, tools.definitions)
        for _ in range(self.max_turns):
            reply = await session.model_client.request_reply(chat.build_request())
            if tool_uses := chat.add_reply(reply):
                chat.add_tool_results([await tools.call_tool(tool_use) for tool_use in tool_uses])
                continue
            text = reply.text.strip()
            if reply.has_reached_token_limit:
                return AgentResult(text, "the model's answer was truncated at its token limit (--max-tokens)")
            user_message = await dialogue.request_reply(text)
            if user_message is None:
                return AgentResult(dialogue.build_answer(text))
            chat.add_message("user", user_message)
        return AgentResult("", f"the model gave no answer in {self.max_turns} turns (--max-turns)")

    def _create_chat(
        self, session: GatewaySession, task: Task, tool_definitions: list[dict[str, Any]]
    ) -> Chat:
        """Start the conversation in the provider's protocol or, in a replay, in the recording's."""
        provider_name, model = split_model_name(self.model)
        client = session.model_client
        protocol = select_protocol(client.providers.get_provider(provider_name), self.settings.protocol)
        protocols = [protocol]
        if provider_name == "openai" and (client.providers.is_offline or not self.settings.protocol):
            protocols.append("responses" if protocol == "chat" else "chat")
        task_prompt = build_system_prompt(task)
        # Recordings from before version 0.3.0 lack the servers' instructions.
        system_prompts = dict.fromkeys([append_server_instructions(task_prompt, session), task_prompt])
        chats = [
            CHAT_CLASSES[protocol](model, system_prompt, tool_definitions, self.settings)
            for protocol in protocols
            for system_prompt in system_prompts
        ]
        if not client.is_replaying:
            del chats[1:]
        for chat in chats:
            for message in list_prompt_messages(task):
                chat.add_message(message["role"], message["content"])
        if len(chats) == 1:
            return chats[0]
        return chats[client.select_recorded_request([chat.build_request() for chat in chats])]


class ToolDispatcher:
    """Offers the task's tools under names that providers accept, plus a shell, and executes calls to them."""

    def __init__(self, context: AgentContext, *, has_shell: bool) -> None:
        self._context = context
        self._original_names: dict[str, str] = {}
        self._shell_name: str | None = None
        self.definitions: list[dict[str, Any]] = []
        """The tools to send to the model."""
        tools = context.gateway_session.list_tools()
        if context.task.user:  # The user takes part through ordinary messages instead.
            tools = [tool for tool in tools if tool["name"] != ASK_USER_TOOL_NAME]
        # Names that are already valid come first, so that they are unchanged in a collision.
        for tool in sorted(tools, key=lambda tool: _sanitize_tool_name(tool["name"]) != tool["name"]):
            name = _sanitize_tool_name(tool["name"])
            if name in self._original_names:
                name = f"{name[:57]}_{hash_value(tool['name'])[:6]}"
            self._original_names[name] = tool["name"]
            self.definitions.append(tool | {"name": name})
        if has_shell:
            self._shell_name = choose_shell_name(self._original_names)
            self.definitions.append({"name": self._shell_name, **SHELL_TOOL_DEFINITION})

    async def call_tool(self, tool_use: ToolUse) -> ToolUseResult:
        if tool_use.name != self._shell_name:
            name = self._original_names.get(tool_use.name, tool_use.name)
            outcome = await self._context.gateway_session.call_tool(name, tool_use.arguments, "model")
            return ToolUseResult(tool_use, format_outcome(outcome), is_error=bool(outcome.error))
        # The gateway session has already recorded this call from the model's reply.
        return ToolUseResult(tool_use, *await run_shell_tool(self._context, tool_use.arguments))


def _sanitize_tool_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
