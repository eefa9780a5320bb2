"""File checks and the judge on an agent's documents, in a run and in a regrade."""

import json

from proctor.runner.regrade import regrade
from tests.support.documents import build_docx, build_notebook, build_paragraph, build_pdf
from tests.support.gateway_agents import PASS_VERDICT

AGENT_FILES = {
    "report.docx": build_docx(build_paragraph("Total: 1", "200")),
    "report.pdf": build_pdf("Total: 1200"),
    "fake.docx": b"Total: 1200",
    "book.ipynb": build_notebook("# Total", {"output_type": "stream", "text": "1200"}),
    "notes.md": b"**Total** <!-- 1200 -->",
}


def test_checks_and_judge_read_documents(write_files, run_evaluation, any_sandbox, start_provider):
    model = start_provider(PASS_VERDICT)
    expected = {
        "files": [
            {"path": "report.docx", "text": 1200},
            {"path": "report.pdf", "text": 1200, "must_not_contain": "Helvetica"},
            {"path": "fake.docx", "text": 1200},
            {"path": "book.ipynb", "json": {"nbformat": 4}},
            {"path": "notes.md", "text": "**Total** <!-- 1200", "text_match": "substring"},
        ],
        "judge": [
            {"id": "read", "criterion": "Has a total.", "files": ["report.docx", "book.ipynb"]},
            {"id": "absent", "criterion": "Has no secret.", "files": "absent.docx"},
        ],
    }
    task_files = {f"task/oracle/files/{name}": content for name, content in AGENT_FILES.items()}
    task_files |= {"task/task.md": "Report.", "task/oracle/solve.sh": "cp /oracle/files/* ."}
    root = write_files(task_files | {"task/verifier/expected.yaml": json.dumps(expected)})
    run = run_evaluation(root / "task", agent="oracle", sandbox=any_sandbox, judge_model="gpt-4o")

    def get_failures(run):
        return {check.name: check.detail for check in run.results[0].checks if not check.passed}

    assert run.results[0].status == "failed"
    assert get_failures(run) == {
        "file: fake.docx": "it exists, but cannot be read: it is not a valid docx file "
        "(BadZipFile: File is not a zip file)",
        "judge: absent": 'the file "absent.docx" does not exist',
    }
    (request,) = model.requests
    shown_files = {"report.docx": "Total: 1200", "book.ipynb": "# Total\nprint(total)\n1200"}
    assert json.dumps(shown_files, indent=0) in request.body["messages"][-1]["content"]

    expected = {
        "files": ["fake.docx", {"path": "report.docx", "text": "Total"}],
        "judge": expected["judge"][:1],
    }
    write_files({"task/verifier/expected.yaml": json.dumps(expected)})
    assert regrade(run.folder).run.results[0].status == "passed"

    # Version 0.2.0 stored no text for a binary file.
    evidence_path = run.folder / run.results[0].folder / "evidence.json"
    evidence = json.loads(evidence_path.read_text())
    evidence["files"]["report.docx"] = None
    evidence_path.write_text(json.dumps(evidence))
    assert list(regrade(run.folder).left.values()) == [
        "the run did not store the text of report.docx; rerun the task"
    ]
