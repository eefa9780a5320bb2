"""Converting a task's docker-compose.yaml."""

import pytest

from proctor.errors import TaskFileError


@pytest.fixture
def load_compose_task(load_harbor_task):
    """load_compose_task(text, **options) loads a Harbor task whose docker-compose.yaml is `text`."""
    return lambda text, **options: load_harbor_task("", {"environment/docker-compose.yaml": text}, **options)


def test_file_with_only_main_service_creates_no_project(load_compose_task, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    text = """
        services:
          main:
            build: {context: "${CONTEXT_DIR}"}
            image: ${MAIN_IMAGE_NAME}
            command: [sh, -c, sleep infinity]
            network_mode: ${NETWORK_MODE:-bridge}
            environment: [TOKEN, "A=${HOME:-${TEST_DIR}}", "B=$$x${TOKEN:+!}"]
            volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
            deploy: {resources: {limits: {cpus: "${CPUS}", memory: 1g}}}
        """
    assert "pass --allow-env TOKEN" in load_compose_task(text).refusal
    task = load_compose_task(text, allow_env=["TOKEN"])
    environment = task.environment
    assert (task.refusal, environment.compose, environment.setup) == (None, None, [])
    assert (environment.env, environment.memory_mb) == ({"TOKEN": "secret", "A": "/tests", "B": "$x!"}, 1024)


@pytest.mark.parametrize(
    ("service", "expected_reason"),
    [
        ("privileged: true", "side.privileged"),
        ("cap_add: [SYS_ADMIN]", "side.cap_add"),
        ("pid: host", "side.pid"),
        ("network_mode: host", "side.network_mode: host"),
        ("network_mode: 'container:main'", "side.network_mode: container:main"),
        ("extends: {file: ../other.yaml, service: a}", "side.extends"),
        ("extra_hosts: ['a:host-gateway']", "host-gateway"),
        ("env_file: ../task.toml", "side.env_file"),
        ("networks: {n: {ipv4_address: 10.0.0.2}}", "side.networks.n.ipv4_address"),
        ("build: ../tests", "side.build.context"),
        ("build: {dockerfile: ../tests/test.sh}", "side.build.dockerfile"),
        ("build: {network: host}", "side.build.network"),
        ("build: {args: [HOME]}", "--allow-env HOME"),
        ("command: echo $HOME", "--allow-env HOME"),
        ("volumes: ['../tests:/t']", "--allow-mount"),
        ("volumes: ['${HOST_VERIFIER_LOGS_PATH}:/logs/verifier']", "side.volumes"),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}", "devices"),
        ("image: a\nvolumes: {v: {driver_opts: {o: bind}}}", "volumes.v.driver_opts"),
        ("image: a\nnetworks: {n: {external: true}}", "networks.n.external"),
        ("image: a\ninclude: [other.yaml]", "`include`"),
    ],
)
def test_setting_that_accesses_host_is_named_in_skip_reason(load_compose_task, service, expected_reason):
    assert expected_reason in load_compose_task(f"services:\n  side:\n    {service}").refusal


def test_ports_are_exposed_to_the_project_but_not_published(load_compose_task):
    ports = "[80, '127.0.0.1:8080:81', '[::1]:90-91:82-83/udp', {target: 84, published: 1}]"
    task = load_compose_task(f"services: {{main: {{ports: ['1:2']}}, side: {{ports: {ports}}}}}")
    services = task.environment.compose.project["services"]
    assert (task.refusal, services["side"]["expose"]) == (None, ["80", "81", "82-83/udp", "84/tcp"])
    assert not any("ports" in service for service in services.values())
    with pytest.raises(TaskFileError, match=r"docker-compose.yaml:1: .*ports"):
        load_compose_task("services: {side: {ports: [http]}}")


def test_dotenv_file_and_main_image_name_are_resolved(load_harbor_task):
    text = "services: {main: {image: app}, worker: {image: app, command: work $QUEUE}}"
    task = load_harbor_task(
        "", {"environment/docker-compose.yaml": text, "environment/.env": "QUEUE='a' # Note"}
    )
    worker = task.environment.compose.project["services"]["worker"]
    assert (task.refusal, worker["image"], worker["command"]) == (None, "proctor-main", ["work", "a"])


@pytest.mark.parametrize("line", ['build: "\\0"', 'env_file: ["\\0"]', 'volumes: ["./\\0:/a"]'])
def test_nul_in_path_reports_location(load_compose_task, line):
    with pytest.raises(TaskFileError, match=r"docker-compose.yaml:3: .*contains a NUL"):
        load_compose_task(f"services:\n  side:\n    {line}")


@pytest.mark.parametrize("aliases", ["1.5", "db", "[[db]]"])
def test_invalid_network_aliases_report_location(load_compose_task, aliases):
    text = "services:\n  side:\n    networks: {n: {aliases: %s}}"
    with pytest.raises(TaskFileError, match=r"docker-compose.yaml:3: .*aliases"):
        load_compose_task(text % aliases)
    sidecar = load_compose_task(text % "[db]").environment.compose.project["services"]["side"]
    assert sidecar["networks"] == {"n": {"aliases": ["db"]}}


def test_bind_mount_is_checked_by_its_real_path(load_compose_task, write_file, tmp_path):
    write_file("keys/token", "secret")
    write_file("t/environment/Dockerfile", "")
    (tmp_path / "t/environment/data").symlink_to(tmp_path / "keys")
    text = "services: {main: {volumes: ['./data:/data:ro']}}"
    assert f"pass --allow-mount {tmp_path}/keys" in load_compose_task(text).refusal
    task = load_compose_task(text, allow_mount=[tmp_path / "keys"])
    assert (task.refusal, task.environment.compose.project) == (None, {})
    assert task.environment.compose.mounts[0]["source"] == str(tmp_path / "keys")
