"""`proctor serve --openenv`: episodes over OpenEnv's WebSocket protocol."""
