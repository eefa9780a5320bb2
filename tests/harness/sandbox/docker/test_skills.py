"""Removing skills from a build context."""

from proctor.sandbox.docker.skills import copy_context_without_skills


def test_context_copy_omits_skills_directory_and_its_copy_instructions(write_file, tmp_path):
    removed_lines = [
        "COPY skills /root/.claude/skills",
        "copy --chown=a ./skills/ /x/\r",
        'COPY ["skills/a", "/b c"]',
    ]
    retained_lines = [
        "COPY skills.txt /x",
        "COPY data /skills",
        "COPY --from=a skills /x",
        "COPY skills data /x/",
    ]
    write_file("c/Dockerfile", "\n".join(removed_lines + retained_lines).encode())
    write_file("c/skills/a/SKILL.md", "")
    write_file("c/data/skills", "")
    with copy_context_without_skills(tmp_path / "c") as context_copy:
        assert (context_copy / "Dockerfile").read_text().strip().split("\n") == retained_lines
        assert not (context_copy / "skills").exists() and (context_copy / "data/skills").exists()
