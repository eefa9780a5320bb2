"""The Model Context Protocol: the gateway's own server, and clients and proxies for a task's servers."""
