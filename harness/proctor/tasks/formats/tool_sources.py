"""Loads the entries of a `tools` key: inline tools, tool files and OpenAPI documents."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import RootModel

from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.response_files import load_response_files
from proctor.tasks.formats.schema import (
    OpenApiSource,
    Tools,
    is_openapi_mapping,
)
from proctor.tasks.parsing.document import Document
from proctor_mocks.tool_definitions import parse_tool_definitions


@dataclass
class ToolLoader:
    """Loads tools whose file references are relative to `base_directory`."""

    context: LoadContext
    base_directory: Path
    suite_directory: Path

    def merge_sources(self, node: Document, sources: Tools | str | list[str | Tools], tools: Tools) -> Tools:
        """Overlay `sources`, the `tools` key of `node`, on `tools`."""
        for index, source in enumerate(sources if isinstance(sources, list) else [sources]):
            if source:
                source_node = node.find_nearest("tools", index)
                tools = _merge_tools(tools, self._load_tools(source_node, source), source_node)
        return tools

    def _load_tools(self, node: Document, source: str | Tools) -> Tools:
        """Return the tools of one entry of `tools`."""
        if isinstance(source, str):
            return self._load_tools_file(node, source)
        if is_openapi_mapping(source):
            return self._load_openapi_tools(node, node.validate(OpenApiSource))
        return self._read_tool_files(node, source, self.base_directory)

    def _load_openapi_tools(self, node: Document, source: OpenApiSource) -> Tools:
        from proctor.tasks.formats.openapi.operations import convert_operations

        document = self._read_data_file(node, source.openapi)
        key = document.path, source.model_dump_json(exclude_unset=True, exclude={"openapi"})
        if key not in self.context.tools_by_openapi_source:
            operations = convert_operations(document, source, node)
            self.context.tools_by_openapi_source[key] = {name: item.tool for name, item in operations.items()}
        return self.context.tools_by_openapi_source[key]

    def _load_tools_file(self, node: Document, name: str) -> Tools:
        document = self._read_data_file(node, name)
        if is_openapi_mapping(document.value):
            return self._load_openapi_tools(node, OpenApiSource(openapi=name))
        if document.path not in self.context.tools_by_file:
            self.context.tools_by_file[document.path] = self._read_tool_files(
                document, _parse_tools(document), document.path.parent
            )
        return self.context.tools_by_file[document.path]

    def _read_tool_files(self, node: Document, tools: Tools, directory: Path) -> Tools:
        """Return `tools` with the content of their response and Python files, relative to `directory`."""
        tools = self._load_response_files(tools, node.find_nearest("tools"), directory)
        completed_tools = dict(tools)
        for name, tool in tools.items():
            if tool.python:
                tool_node = node.find_nearest("tools", name, "python")
                module = self.context.read_python_module(
                    tool_node, tool.python.file, directory, self.suite_directory
                )
                completed_tools[name] = module.complete_tool(tool, tool_node)
        return completed_tools

    def _load_response_files(self, tools: Tools, node: Document, base_directory: Path) -> Tools:
        def resolve_path(file_node: Document, name: str) -> Path:
            path = self.context.resolve_path(file_node, name, base_directory, self.suite_directory)
            self.context.response_files.add(path)
            return path

        return tools | {
            name: load_response_files(tool, node.find_nearest(name), resolve_path)
            for name, tool in tools.items()
            if tool.has_response_files
        }

    def _read_data_file(self, node: Document, name: str) -> Document:
        return self.context.read_data_file(node, name, self.base_directory, self.suite_directory)


def _merge_tools(base: Tools, overrides: Tools, overrides_node: Document) -> Tools:
    """Return the tools of both mappings. A tool in `overrides` extends that of the same name in `base`."""
    tools = dict(base)
    for name, tool in overrides.items():
        try:
            tools[name] = tool.apply_to_base(tools[name]) if name in tools else tool
        except ValueError as error:
            raise overrides_node.find_nearest(name).build_error(f"the tool {name!r}: {error}") from None
    return tools


def _parse_tools(document: Document) -> Tools:
    """Parse tools by name, optionally under `tools`, or a list of MCP, OpenAI or Anthropic definitions."""
    definitions = document.find_nearest("result", "tools")
    if not isinstance(definitions.value, list):
        return document.find_nearest("tools").validate(RootModel[Tools]).root
    tools: Tools = {}
    for definition in definitions:
        try:
            [(name, tool)] = parse_tool_definitions([definition.value]).items()
        except ValueError as error:
            raise definition.build_error(str(error)) from None
        if name in tools:
            raise definition.build_error(f"the tool {name!r} is defined twice; keep one")
        tools[name] = tool
    return tools
