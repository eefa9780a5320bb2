import json

import pytest

from proctor_mocks.tools import Tool
from tests.support.mock_tools import call_single_tool


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{{ args.x }}", "007", "007"),
        ("{{ args.x }}", [1, True, None], [1, True, None]),
        ("{{ args.x }}", "{{ 7 * 7 }}", "{{ 7 * 7 }}"),
        ("got {{ args.x }}{{ args.y }}\n", {"a": True}, 'got {"a": true}\n'),
        ("{{ args.y.z }}", 1, None),
        ("{{ args.x | default(5) }}", None, 5),
        ("{{ args.x.items }}", {"items": 2}, 2),
        ("{{ args.x.__class__ }}", "a", None),
        ("{{ args.x + 0.2 }}", 0.1, 0.3),
        ("{{ args.x | selectattr('n', 'gt', 1) | map(attribute='n') }}", [{"n": 1}, {"n": 2}], [2]),
        ("{{ args.x[1:] }}", [1, 2], [2]),
        ("{% for n in args.x %}{{ loop.index }}={{ n }} {% endfor %}", ["a", "b"], "1=a 2=b "),
        ("{% raw %}{{ code }}{% endraw %} {#", 1, "{{ code }} {#"),
    ],
)
def test_templates_preserve_types_and_never_evaluate_arguments(template, value, expected):
    assert json.dumps(call_single_tool({"response": template}, {"x": value}).result) == json.dumps(expected)


def test_template_false_leaves_braces_literal():
    assert (
        call_single_tool({"template": False, "rules": [{"response": "<p>{{ user }} {%"}]}).result
        == "<p>{{ user }} {%"
    )


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ args.x * 3 }}", "5"),
        ("{{ (args.x | string) * args.x }}", 10**12),
        ("{{ 9 ** args.x }}", 10**12),
        ("{{ 1 / args.x }}", 0),
        pytest.param("{% for a in args.x %}{{ args.x }}{% endfor %}", "a" * 5000, id="oversized output"),
        ("{{ args.x is even }}", "%99999d"),
        ("{{ args.x * 10 }}", 1e308),
        ("{{ args.x | float }}", "nan"),
        ("{{ args.y + 1 }}", 1),
        ("{{ args.x | int(base=16) }}", "f" * 5000),
        ("{{ [1] | sort(attribute=args.x) }}", "a," * 200),
        ("{{ args.x | sort }}", [1, "a"]),
    ],
)
def test_template_error_caused_by_arguments_rejects_call(template, value):
    outcome = call_single_tool({"set": {"state.n": 1}, "response": template}, {"x": value})
    assert (outcome.refusal, outcome.status, outcome.changes) == ("invalid", 400, [])
    assert template in outcome.diagnostic and "args" not in outcome.error.message


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"response": "{{ user.name }}"}, "template: false"),
        ({"response": "{{ arg.x }}"}, "did you mean args"),
        ({"rules": [{"if": "args.x ==", "response": 1}]}, r"rules\[0\].if"),
        ({"response": "{{ args.x.lower() }}"}, "use a filter"),
        ({"response": "{{ 1 if args.x | lenght }}"}, "did you mean length"),
        ({"response": "{% include 'x' %}"}, "only statements"),
        ({"response": "{{ 5 | round(args.n) }}"}, "cannot be variables"),
        ({"rules": [{"if": "{{ args.x }} == 1", "response": 1}]}, "remove the braces"),
        ({"set": {"args.x": 1}}, "not a path within the state"),
        ({"let": {"n": "state.a | first"}, "set": {"n.x": 1}}, "not a path within the state"),
        ({"let": {"a": "b", "b": "a"}}, "depend on each other"),
        ({"let": {"state": "1"}}, "already defined"),
    ],
)
def test_invalid_template_raises_at_load_time(spec, message):
    with pytest.raises(ValueError, match=message):
        Tool.model_validate(spec)
