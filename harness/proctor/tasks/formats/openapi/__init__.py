"""OpenAPI 3.0 and 3.1 specifications as a source of mock tools. It is imported only when a task uses one."""
