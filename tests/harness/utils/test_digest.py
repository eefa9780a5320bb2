"""Content hashes of files and directories."""

import os

from proctor.utils.digest import hash_tree


def test_tree_hash_depends_only_on_names_contents_execute_bits_and_link_targets(write_file, tmp_path):
    file = write_file("tree/a/f", "1")
    external_file = write_file("outside", "1")
    root = tmp_path / "tree"
    digests = [hash_tree(root)]
    for mutate in (
        lambda: file.write_text("2"),
        lambda: file.chmod(0o755),
        lambda: file.rename(root / "f"),
        lambda: (root / "empty").mkdir(),
        lambda: os.mkfifo(root / "pipe"),
        lambda: (root / "link").symlink_to("f"),
        lambda: ((root / "link").unlink(), (root / "link").symlink_to(external_file)),
    ):
        mutate()
        assert hash_tree(root) not in digests
        digests.append(hash_tree(root))
    external_file.write_text("2")
    write_file("tree/a/__pycache__/x.pyc", "")
    (root / "f").chmod(0o700)
    os.utime(root / "f", (0, 0))
    assert hash_tree(root) == digests[-1]
    assert (
        hash_tree(external_file)
        == hash_tree(write_file("renamed", "2"))
        != hash_tree(write_file("other", "3"))
    )
