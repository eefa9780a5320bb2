"""Recognizing the Dockerfiles that need BuildKit."""

import pytest

from proctor.sandbox.docker.dockerfile import find_buildkit_features


@pytest.mark.parametrize(
    ("content", "expected_description"),
    [
        ("RUN <<EOF\necho a\nEOF", "a heredoc"),
        ("run cat <<-'END' > /a\r\n\tb\r\n\tEND\r\n", "a heredoc"),
        ('RUN true && \\\n# comment\n  python3 - << "PY"\nPY', "a heredoc"),
        ("ONBUILD COPY <<a.txt /\na.txt", "a heredoc"),
        ("# escape=`\nRUN `\n --network=none true", "`RUN --network`"),
        ("RUN --mount=type=cache,target=/a true", "`RUN --mount`"),
        ("COPY --from=a --chmod=755 a b", "`COPY --chmod`"),
        ("ADD --checksum=sha256:0 a b", "`ADD --checksum`"),
        ("ADD https://example.invalid/a.git#v1 /a", "`ADD` of a Git repository"),
        ('ADD ["git@example.invalid:a/b", "/a"]', "`ADD` of a Git repository"),
        ("ADD https://example.invalid/a.git/b.tar /a\nADD a.git /a", None),
        ("ARG TARGETARCH", "the automatic argument TARGETARCH"),
        ("FROM --platform=${BUILDPLATFORM} a", "the automatic argument BUILDPLATFORM"),
        ("# syntax=example/frontend", "the frontend `example/frontend`"),
        ("# syntax=docker/dockerfile:1\nFROM --platform=linux/amd64 a", None),
        ("ARG TARGETARCH=amd64\nCOPY --chown=1 --from=a a b\nRUN ls --all", None),
        ("RUN echo $((1 << 4)) '<<EOF'; cat <<< EOF\n# RUN <<EOF", None),
        ("\\\n\nONBUILD\n\\", None),
    ],
)
def test_find_buildkit_features(tmp_path, content, expected_description):
    (tmp_path / "Dockerfile").write_bytes(content.encode())
    descriptions = [feature.description for feature in find_buildkit_features(tmp_path / "Dockerfile")]
    assert descriptions == ([expected_description] if expected_description else [])
