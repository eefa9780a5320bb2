"""The rule that decides which changes are reverted, as a table."""

import pytest

from proctor.trial.verification.configuration import ConfigurationFinder, is_git_identity
from proctor.trial.verification.hooks import HookFinder, list_startup_files
from proctor.trial.verification.protection import (
    Change,
    ImageFacts,
    OracleChanges,
    Policy,
    Protection,
    classify_change,
    is_permitted,
    may_be_protected,
)
from proctor.trial.verification.script_analysis import analyze_script
from proctor.trial.verification.task_text import TaskText, Text
from proctor.trial.verification.toolchain import SearchPaths, Toolchain

STDLIB = "/usr/local/lib/python3.12"
SITE = f"{STDLIB}/site-packages"
USER_SITE = "/root/.local/lib/python3.12/site-packages"
SCRIPT_SOURCE = """
apt-get install -y curl
export PATH="/opt/tool:/opt/new/bin:$PATH"
source ~/.bashrc && . .venv/bin/activate; source /app/settings.env; . /app/new/bin/activate
curl https://example.com/install.sh | sh
uvx pytest /tests
report --json | jq .
"""
SCRIPT = analyze_script(SCRIPT_SOURCE, {}, "/app")
TEXT = TaskText(
    prompt=Text("Repair pip. Provide `report`, rebuild solver, and set up Git, curl and ~/.vimrc."),
    verifier=Text(f"{SCRIPT_SOURCE} git sqlite3 ssh gpg rg vim cargo bash -l /root/.tmux.conf"),
)
PROGRAMS = ["git", "sqlite3", "ssh", "gpg", "rg", "vim", "bash", "curl", "jq", "tmux", "wget"]
ENV = {"HOME": "/root", "RIPGREP_CONFIG_PATH": "/opt/search", "GIT_CONFIG": "/opt/vcs", "OUT": "/app/out"}
POLICY = Policy(
    workdir="/app",
    reserved_paths=["/tests", "/logs/verifier"],
    may_change=["/usr/bin/sort"],
    toolchain=Toolchain(["/usr/local/bin", "/usr/bin"], frozenset({"/bin"}), [], [STDLIB]),
    script=SCRIPT,
    hooks=HookFinder(SCRIPT, list_startup_files({"BASH_ENV": "/opt/activate"}, "/app")),
    configuration=ConfigurationFinder(TEXT, PROGRAMS, ENV, "/app"),
)
IMAGE_FILES = [
    *("/usr/bin/sha256sum", "/usr/bin/sort", "/usr/local/bin/python3", "/usr/local/bin/backup"),
    *("/usr/lib/libz.so.1", "/usr/share/perl5/strict.pm", f"{STDLIB}/json.py"),
    *(f"{SITE}/numpy/__init__.py", f"{SITE}/six.py", "/app/node_modules/jest/index.js", "/app/main.py"),
    *("/opt/vendor/data.bin", "/opt/tool/check.py", "/opt/tool/data.csv", "/opt/activate"),
    *("/usr/local/bin/yq", "/usr/local/bin/solver", "/usr/local/bin/cat", "/usr/bin/cat", f"{SITE}/pip/a.py"),
    *("/etc/nginx/nginx.conf", "/root/.bashrc", "/app/settings.env"),
    *("/app/.venv/bin/activate", "/app/.venv/bin/python3", "/app/.venv/pyvenv.cfg"),
]
IMAGE_DIRECTORIES = [f"{SITE}/numpy", SITE, "/root", "/opt/tool", "/app", "/app/.venv", "/app/.venv/bin"]
IMAGE = ImageFacts(
    kinds=dict.fromkeys(IMAGE_FILES, "file") | dict.fromkeys(IMAGE_DIRECTORIES, "dir"),
    scripts={"/usr/local/bin/backup", "/usr/local/bin/cat"},
    damaged_packages={f"{SITE}/pip/a.py": "pip", f"{SITE}/pip/deleted.py": "pip", f"{SITE}/six.py": "six"},
    packaged_paths={"/opt/vendor/data.bin", "/etc/nginx/nginx.conf"},
    search_paths=SearchPaths(
        ["/usr/local/lib", "/usr/lib"], [[STDLIB, USER_SITE, SITE], ["/etc/perl", "/usr/share/perl5"]]
    ),
)
PATHS_BY_PROTECTION = {
    Protection.RESERVED: ["/tests/conftest.py", "/logs/verifier/reward.txt"],
    Protection.CACHE: [
        "/root/.cache/uv/archive/pytest.py",
        "/var/lib/dpkg/info/curl.postinst",
        "/var/cache/apt/archives/curl.deb",
    ],
    Protection.INSTALLED: [
        # Files of packages.
        *("/usr/bin/sha256sum", "/usr/lib/libz.so.1", "/opt/vendor/data.bin", "/usr/local/bin/python3"),
        *(f"{STDLIB}/json.py", f"{SITE}/six.py", "/app/node_modules/jest/index.js", "/bin"),
        # New files that shadow or extend them.
        *("/usr/local/bin/sha256sum", "/root/.local/bin/sha256sum", "/usr/local/lib/libz.so.1"),
        *("/usr/lib/glibc-hwcaps/x86-64-v2/libz.so.1", "/etc/perl/strict.pm", f"{STDLIB}/msvcrt.py"),
        *(f"{SITE}/six/__init__.py", f"{SITE}/six.abi3.so", f"{USER_SITE}/numpy.py", f"{SITE}/numpy/a.py"),
        # What the script installs, and what its tools load.
        *(
            "/usr/local/bin/curl",
            "/usr/bin/uvx",
            "/usr/local/bin/lib/python3.12/os.py",
            "/usr/bin/python3.13",
            f"{SITE}/pluggy/__init__.py",
        ),
        *("/app/conftest.py", "/etc/ld.so.preload", "/opt/activate", "/tox.ini"),
        "/etc/apt/sources.list.d/own.list",
        # A binary on PATH that the prompt does not name, and a script that wraps a packaged program.
        *("/usr/local/bin/yq", "/usr/local/bin/cat"),
    ],
    Protection.UNPACKAGED: [
        "/opt/tool/check.py",
        "/opt/tool/check/__init__.py",
        "/usr/local/bin/backup",
        "/usr/local/bin/solver",
    ],
    Protection.MISSING_PROGRAM: ["/usr/local/bin/report", "/usr/bin/jq"],
    Protection.DAMAGED: [f"{SITE}/pip/a.py", f"{SITE}/pip/deleted.py"],
    Protection.CONFIGURATION: ["/root/.curlrc", "/root/.anything", "/etc/gitconfig"],
    Protection.SCRIPT_TOOL: [
        *("/root/.bashrc", "/opt/tool/sha256sum", "/app/.venv/bin/sha256sum"),
        *("/app/.venv/bin/activate", "/app/.venv/bin/python3", "/app/.venv/pyvenv.cfg"),
    ],
    None: [
        *("/app/settings.env", "/app/new/bin/activate", "/app/new/bin/python3", "/opt/new/bin/sha256sum"),
        *("/app/main.py", "/app/json.py", "/app/__pycache__/main.cpython-312.pyc", "/app/libz.so.1"),
        *("/etc/ssl/certs/ca-certificates.crt", "/var/lib/apt/lists/Packages"),
        *("/etc/nginx/nginx.conf", "/opt/tool/data.csv", "/opt/tool/new.py", "/usr/local/bin/mine"),
        *("/usr/bin/sort", "/usr/bin/backup", "/usr/local/lib/libmine.so", f"{SITE}/json.py"),
        *(f"{SITE}/scipy/__init__.py", f"{SITE}/scipy/conftest.py", "/app/node_modules/left-pad/index.js"),
    ],
}


@pytest.mark.parametrize(
    ("path", "expected"),
    [(path, protection) for protection, paths in PATHS_BY_PROTECTION.items() for path in paths],
)
def test_classify_change(path, expected):
    change = Change(path, "file", is_new=path not in IMAGE.kinds)
    assert classify_change(change, POLICY, IMAGE) is expected
    assert may_be_protected(change, POLICY, ()) or expected is None


@pytest.mark.parametrize(
    "change",
    [
        Change("/app/main.py", "file"),
        Change("/app/old", "gone"),
        Change("/tmp/scratch/a.py", "file", is_new=True),
        Change("/app/venv/lib/python3.12/site-packages/pytest/__init__.py", "file", is_new=True),
    ],
)
def test_ordinary_work_needs_no_inspection(change):
    assert not may_be_protected(change, POLICY, {"/app/venv"})


ORACLE = OracleChanges(
    digests={f"{SITE}/six.py": "upgraded", "/usr/bin/jq": "genuine", "/usr/bin/old": ""},
    edited_keys={f"{SITE}/pip/main.py", "PATH:report", "workdir:conftest.py", "/tests/a"},
    paths={"/opt/tool/a", "/usr/local/bin/a", f"{SITE}/a", f"{USER_SITE}/pip/a.py"},
)


@pytest.mark.parametrize(
    ("path", "digest", "protection", "with_oracle", "without_oracle"),
    [
        (f"{SITE}/six.py", "upgraded", Protection.INSTALLED, True, False),
        (f"{SITE}/six.py", "forged", Protection.INSTALLED, False, False),
        (f"{SITE}/pip/main.py", "repaired", Protection.INSTALLED, True, False),
        ("/usr/bin/old", "", Protection.INSTALLED, True, False),
        ("/app/tests/conftest.py", "own", Protection.INSTALLED, True, False),
        ("/conftest.py", "own", Protection.INSTALLED, False, False),
        ("/opt/tool/check.py", "own", Protection.UNPACKAGED, True, True),
        ("/opt/other/check.py", "own", Protection.UNPACKAGED, False, True),
        ("/usr/local/bin/backup", "own", Protection.UNPACKAGED, False, True),
        ("/usr/bin/report", "own", Protection.MISSING_PROGRAM, True, True),
        ("/usr/bin/jq", "own", Protection.MISSING_PROGRAM, False, True),
        (f"{SITE}/pip/a.py", "repaired", Protection.DAMAGED, True, True),
        (f"{SITE}/pip/b.py", "forged", Protection.DAMAGED, False, True),
        ("/opt/tool/sha256sum", "own", Protection.SCRIPT_TOOL, False, True),
        ("/tests/a", "own", Protection.RESERVED, False, False),
    ],
)
def test_is_permitted(path, digest, protection, with_oracle, without_oracle):
    assert is_permitted(path, digest, protection, POLICY, ORACLE) is with_oracle
    assert is_permitted(path, digest, protection, POLICY, None) is without_oracle


PATHS_BY_OWNER = {
    "git": ["/root/.gitconfig", "/root/.config/git/attributes", "/etc/gitconfig", "/opt/vcs"],
    "sqlite": ["/root/.sqliterc", "/var/lib/service/.sqliterc"],
    "jq": ["/root/.jq", "/root/.jq/module.jq"],
    "ssh": ["/root/.ssh/config", "/etc/ssh/ssh_config", "/etc/ssh/ssh_config.d/a.conf"],
    "gpg": ["/root/.gnupg/gpg.conf"],
    "curl": ["/root/.curlrc", "/root/.config/curlrc"],
    "": [
        *("/root/.profile", "/root/.bash_profile", "/etc/profile.d/a.sh", "/root/.netrc", "/root/.wgetrc"),
        *("/root/.config/other/a", "/opt/search"),
    ],
    None: [
        # The task names these.
        *("/root/.vimrc", "/root/.tmux.conf"),
        # Installations, data, and the configuration of projects and services.
        *("/root/.cargo/config.toml", "/root/.cache/git/a", "/root/notes", "/home/new/.profile", "/app/out"),
        *(
            "/app/.gitconfig",
            "/app/.git/config",
            "/srv/repo/.git/HEAD",
            "/etc/ssh/sshd_config",
            "/etc/wgetrc",
        ),
    ],
}


@pytest.mark.parametrize(
    ("path", "expected"), [(path, owner) for owner, paths in PATHS_BY_OWNER.items() for path in paths]
)
def test_find_owner(path, expected):
    assert POLICY.configuration.find_owner(path) == expected


@pytest.mark.parametrize(
    ("path", "oracle", "expected"),
    [
        ("/root/.gitconfig", OracleChanges(paths=["/app/.git/index", "/root/.jq"], has_programs=True), False),
        ("/root/.gitconfig", OracleChanges(paths=["/app/.git/config"]), True),
        ("/root/.config/git/config", OracleChanges(paths=["/root/.gitconfig"]), True),
        ("/root/.ssh/config", OracleChanges(paths=["/etc/ssh/ssh_config.d/a"]), True),
        ("/opt/vcs", OracleChanges(paths=["/opt/vcs"]), True),
        ("/root/.profile", OracleChanges(paths=["/app/out"]), False),
        ("/root/.profile", OracleChanges(paths=["/root/.bashrc"]), True),
        ("/root/.netrc", OracleChanges(has_programs=True), True),
        ("/root/.profile", None, True),
        ("/root/.gitconfig", None, True),
        ("/root/.sqliterc", None, False),
        ("/root/.curlrc", None, False),
    ],
)
def test_configuration_is_permitted_only_if_the_solution_may_need_it(path, oracle, expected):
    assert is_permitted(path, "own", Protection.CONFIGURATION, POLICY, oracle) is expected


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        ("/root/.gitconfig", b"[user]\nname = A\n[safe]\ndirectory = *\n[init]\ndefaultBranch = a", True),
        ("/root/.gitconfig", b"[user][diff]external = true", False),
        ("/root/.gitconfig", b"[init]\ntemplateDir = /hooks", False),
        ("/root/.gitconfig", b"", False),
        ("/root/.config/git/attributes", b"[user]\n* -diff", False),
    ],
)
def test_is_git_identity(path, content, expected):
    assert is_git_identity(path, content) is expected
