"""The worker's state, after any sequence of modifications, must agree with plain Python's."""

import json
from copy import deepcopy
from random import Random

from proctor.guest.python_tools.patches import apply_patch, build_patch
from proctor.guest.python_tools.tracking import build_mirror_patch, revert_mirrors, update_mirror


def modify_randomly(state, random):
    for _ in range(random.randint(0, 3)):
        node = state
        while random.random() < 0.7:
            values = node.values() if isinstance(node, dict) else node
            node = random.choice([value for value in values if isinstance(value, dict | list)] or [node])
        value = random.choice([1, 1.0, True, None, {"a": [{}]}, [[1], {"b": 2}]])
        if isinstance(node, dict):
            key = random.choice("abc")
            removed = node.pop(key, None)
            node[random.choice("abc")] = random.choice([value, removed, deepcopy(removed)])
        elif node and random.random() < 0.5:
            node.pop(random.randrange(len(node)))
            node.reverse()
        else:
            node.insert(random.randint(0, len(node)), value)


def test_interleaved_trials_see_only_their_own_committed_changes():
    random = Random(0)
    states = [{"a": [{"b": 1}], "b": {"c": []}}] * 3
    host_copy = worker_state = mirror = None
    for seed in range(1500):
        index = random.randrange(len(states))
        state = states[index]
        patch = json.loads(json.dumps(build_patch(host_copy, state)))
        worker_state = apply_patch(worker_state, patch)
        host_copy, mirror = state, update_mirror(mirror, worker_state, patch)
        expected = json.loads(json.dumps(state))
        modify_randomly(expected, Random(seed))
        modify_randomly(mirror, Random(seed))
        result = apply_patch(state, json.loads(json.dumps(build_mirror_patch(worker_state, mirror))))
        assert json.dumps(result) == json.dumps(expected)
        revert_mirrors()
        assert json.dumps(mirror) == json.dumps(state)
        if random.random() < 0.7:
            states[index] = result
