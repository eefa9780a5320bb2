import json

from tests.support.check_cases import SOUND_CASES, TOOLS, WEAK_CASES


def test_check_command_prints_reports_and_saves_runs_only_with_out(write_json_suite, run_cli, tmp_path):
    path = write_json_suite(SOUND_CASES["write"], WEAK_CASES["answer-changed advice"], tools=TOOLS)
    process = run_cli("check", path, "--sandbox", "none", "--out", "runs")
    assert process.returncode == 0
    assert process.stdout.splitlines()[2].split()[:5] == ["s/c0", "proctor", "agent", "none", "sound"]
    assert "advice [answer-changed] s/c1" in process.stdout
    assert (tmp_path / "runs/oracle/trials/oracle/s/c0/3/result.json").exists()

    assert run_cli("check", path, "--sandbox", "none", "--strict", "--task", "c0").returncode == 0

    path = write_json_suite(WEAK_CASES["idle-passes error"], tools=TOOLS)
    process = run_cli("check", path, "--sandbox", "none", "--json")
    assert (process.returncode, json.loads(process.stdout)["tasks"][0]["status"]) == (1, "unsound")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["runs", "s.json"]
