import json

import proctor

SUITE = """
thresholds: {metrics: {utility: 0.5}}
labels: [spam, ham]
cases:
  - id: mail
    matrix: {label: [spam, ham]}
    prompt: Classify ${{ label }}.
    expected: {answer: "${{ label }}", answer_match: label, metrics: {utility: {must_say: "${{ label }}"}}}
    oracle: {answer: This is spam.}
"""


def test_metrics_gate_the_run_and_labels_get_a_confusion_matrix(tmp_path):
    (tmp_path / "suite.yaml").write_text(SUITE)
    run = proctor.run(tmp_path / "suite.yaml", proctor.Options(agent="oracle", out=tmp_path / "run"))
    [agent] = json.loads((run.folder / "summary.json").read_text())["agents"]
    assert (run.exit_code, agent["rates"]["metrics"]["utility"]["mean"]) == (0, 0.5)
    [matrix] = agent["confusion_matrices"].values()
    assert matrix["counts"] == {"ham": {"spam": 1}, "spam": {"spam": 1}}

    options = proctor.Options(thresholds={"metrics.utility": "0.6", "metrics.utilty": "1"})
    violations = proctor.regrade(run.folder, options=options).run.summary.breaches
    assert [violation.threshold for violation in violations] == ["metrics.utility", "metrics.utilty"]
