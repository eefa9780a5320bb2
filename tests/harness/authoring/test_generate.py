import asyncio
import json

import pytest

from proctor import Options, ProctorError, UsageError, load
from proctor.authoring.document_chunks import MAX_CHUNK_CHARS
from proctor.authoring.generate import generate_cases
from tests.support.scripted_model import ScriptedModel, ScriptedReply

GUIDE = """\
# Returns

A refund reaches the customer's card within five days.

Unused goods can be returned
within 30 days of delivery. It’s free.

We deliver to every country in Europe.
"""
VALID_PROPOSAL = {
    "prompt": "How long do I have to return a lamp?",
    "answer": "30 days",
    "source_excerpt": "can be returned within 30 days of delivery. It's free.",
    "difficulty": "Easy",
}


def build_reply(*cases):
    return f"Here they are:\n```json\n{json.dumps({'cases': cases})}\n```"


@pytest.fixture
def generate_tasks(write_files, monkeypatch):
    def generate_tasks(*replies, task_type="qa", labels=(), case_count=5, guide=GUIDE):
        directory = write_files({"docs/guide.md": guide, "docs/.private/keys.md": "A SECRET"})
        with ScriptedModel(*replies) as model:
            for name, value in model.env.items():
                monkeypatch.setenv(name, value)
            options = Options(model=["claude-test"])
            output_path = directory / "staged.yaml"
            asyncio.run(
                generate_cases(
                    [directory / "docs"], output_path, task_type, list(labels), case_count, options
                )
            )
        assert "SECRET" not in str(model.requests)
        return load([output_path])

    return generate_tasks


def test_only_cases_with_verbatim_excerpt_are_staged_and_imported(write_files, run_cli):
    directory = write_files({"guide.md": GUIDE, "suite.yaml": "cases: []\n"})
    fabricated_proposal = VALID_PROPOSAL | {
        "prompt": "And a desk?",
        "source_excerpt": "can be returned within 60 days",
    }
    invalid_proposals = (
        fabricated_proposal,
        VALID_PROPOSAL | {"source_excerpt": ""},
        VALID_PROPOSAL,
        VALID_PROPOSAL | {"prompt": "Is it 30 days?"},
        {"prompt": "?"},
    )
    with ScriptedModel(build_reply(VALID_PROPOSAL, *invalid_proposals)) as model:
        process = run_cli("generate", "guide.md", "--model", "gpt-test", "--count", 6, env=model.env)
        assert (
            "never overwritten"
            in run_cli("generate", "guide.md", "--model", "gpt-test", env=model.env).stderr
        )
    assert (process.returncode, len(model.requests)) == (0, 1)
    assert "Dropped 2: the excerpt is not in the document." in process.stderr
    assert run_cli("import", "staged.yaml", "suite.yaml").returncode == 0
    [task] = load([directory / "suite.yaml"])
    assert (task.prompt, task.expected.answer) == (VALID_PROPOSAL["prompt"], ["30 days"])
    excerpt = "can be returned\nwithin 30 days of delivery. It’s free."
    assert task.metadata == {"source": "guide.md:5", "source_excerpt": excerpt}


@pytest.mark.parametrize("separator", ["\n\n", "\r\n\r\n", "\n \t\n"])
def test_rag_case_has_verbatim_passages_and_distractors(generate_tasks, separator):
    [task] = generate_tasks(
        build_reply(VALID_PROPOSAL), task_type="rag", guide=GUIDE.replace("\n\n", separator).encode()
    )
    assert task.context["retrieved_contexts"] == GUIDE.strip().split("\n\n")[1:]
    assert len(task.oracle.answer) <= task.expected.max_length < len(task.prompt)


def test_case_with_unknown_label_is_rejected(generate_tasks):
    cases = VALID_PROPOSAL | {"answer": "returns"}, VALID_PROPOSAL | {"prompt": "Other?", "answer": "other"}
    [task] = generate_tasks(build_reply(*cases), task_type="classification", labels=["returns", "delivery"])
    assert (task.expected.answer, task.expected.answer_match) == (["returns"], "label")


def test_instruction_case_includes_excerpt_and_rubric(generate_tasks):
    [task] = generate_tasks(
        build_reply(VALID_PROPOSAL, VALID_PROPOSAL | {"rubric": "One line."}), task_type="instruction"
    )
    assert (task.expected.rubric, task.prompt.endswith("free.")) == ("One line.", True)


def test_cases_are_distributed_across_chunks(generate_tasks):
    def reply_from_chunk(request):
        first_words = request.body["messages"][-1]["content"].strip().split()[1:6]
        return build_reply(
            VALID_PROPOSAL | {"prompt": f"Why {first_words}?", "source_excerpt": " ".join(first_words)}
        )

    guide = "".join(f"Fact {number:05} is about nothing much.\n\n" for number in range(MAX_CHUNK_CHARS // 12))
    tasks = generate_tasks(reply_from_chunk, case_count=3, guide=guide)
    assert len(tasks) == 3
    for task in tasks:
        line = int(task.metadata["source"].rpartition(":")[2])
        assert guide.split("\n")[line - 1].startswith(task.metadata["source_excerpt"])


def test_provider_error_keeps_accepted_cases(generate_tasks, tmp_path):
    with pytest.raises(ProctorError):
        generate_tasks(build_reply(VALID_PROPOSAL), ScriptedReply(status=401), case_count=15)
    assert len(load([tmp_path / "staged.yaml"])) == 1


@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [({}, ProctorError), ({"task_type": "classification"}, UsageError), ({"case_count": 0}, UsageError)],
)
def test_output_file_is_not_left_without_accepted_cases(generate_tasks, tmp_path, overrides, error_type):
    with pytest.raises(error_type):
        generate_tasks("I would rather not.", **overrides)
    assert not (tmp_path / "staged.yaml").exists()
