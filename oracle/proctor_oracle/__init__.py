"""Decides whether a task is sound. It generates and evaluates runs on plain values; `proctor` executes them.

case            The task as plain values, and replay of tool calls on its mocks
trivial_agents  Agents that do no work, and must get a reward of 0
mutants         Mutations of the oracle's calls and answer, which must not pass
file_mutants    Mutations of the files that the oracle wrote
fairness        Findings for correct work that would fail, from the next two modules
reachability    Arguments that the agent cannot see, in `sources` or through `lookups`
*_equivalents   Variations of the oracle that must pass, unless `instructions` forbid them
rewording       Variations of a text, for messages and arguments
relaxations     Checks that would accept a failing equivalent
state_index     The locations of values in the state
file_formats    Other serializations of a file's data, which file_equivalents requires to pass
outcomes        Findings from the rewards of the oracle and the mutants
fixes           Checks that would reject a surviving mutant
leaks           Answers and private files that the agent can read
lint_*          Static analysis of cases, test.sh and Python tests
findings        Rule names, levels and ignore comments
paths           Sandbox paths, and references to them in prompts
values          Traversal, generation and mutation of JSON values
"""
