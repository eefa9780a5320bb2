"""Reads the stored output of an agent."""


def read_agent_stdout(run, index=0):
    return (run.folder / run.results[index].folder / "agent/stdout.txt").read_text()
