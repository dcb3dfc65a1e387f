"""Wrappers for git commands."""

import os
import re
import subprocess
from pathlib import Path

from pytest_overfit.utils.errors import GitError


def run_git(
    directory: Path,
    *arguments: str,
    index: Path | None = None,
    stdin: bytes = b"",
    accepted_codes: tuple[int, ...] = (0,),
) -> bytes:
    """Run git and return its stdout. `index` overrides the repository's index file."""
    environment = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        process = subprocess.run(
            ["git", *arguments], cwd=directory, env=environment, input=stdin, capture_output=True
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None
    if process.returncode not in accepted_codes:
        stderr = process.stderr.decode(errors="replace").strip()
        raise GitError(f"git {arguments[0]}: {stderr or f'exit code {process.returncode}'}")
    return process.stdout


def _query_git(directory: Path, *arguments: str) -> bytes:
    """Return git's stdout, or b"" outside a repository. Exit code 1 is an empty answer.

    Raise GitError for any other failure, which must not read as the absence of a repository.
    """
    directory = directory.absolute()
    if not any(os.path.lexists(path / ".git") for path in (directory, *directory.parents)):
        return b""
    return run_git(directory, *arguments, accepted_codes=(0, 1))


def get_head_commit(directory: Path) -> str | None:
    return _query_git(directory, "rev-parse", "-q", "--verify", "HEAD").decode().strip() or None


def find_repository_root(directory: Path) -> Path | None:
    return _query_path(directory, "--show-toplevel")


def find_git_directory(directory: Path) -> Path | None:
    """Return the `.git` directory, which all work trees of a clone share."""
    return _query_path(directory, "--git-common-dir")


def _query_path(directory: Path, option: str) -> Path | None:
    output = _query_git(directory, "rev-parse", option).rstrip(b"\r\n")
    return (directory / os.fsdecode(output)).resolve() if output else None


def list_committed_files(directory: Path, path: Path) -> list[Path]:
    """Return the files at or below `path` in HEAD."""
    if not (_is_in_work_tree(directory, path) and get_head_commit(directory)):
        return []
    arguments = ("ls-tree", "-r", "-z", "--name-only", "HEAD", "--", str(path.resolve()))
    return parse_paths(run_git(directory, *arguments))


def find_ignore_rule(directory: Path, paths: list[Path]) -> str | None:
    """Return the location and pattern of a gitignore rule that matches one of `paths`."""
    if not _is_in_work_tree(directory, paths[0]):
        return None
    names = (str(path.resolve()) for path in paths)
    output = _query_git(directory, "check-ignore", "-v", "--no-index", "--", *names)
    rules = [line.partition("\t")[0] for line in output.decode(errors="replace").splitlines()]
    return next((rule for rule in rules if not re.search(r":\d+:!", rule)), None)


def _is_in_work_tree(directory: Path, path: Path) -> bool:
    root = find_repository_root(directory)
    return root is not None and path.resolve().is_relative_to(root)


def parse_paths(output: bytes) -> list[Path]:
    """Parse the NUL-terminated `output` of a git command run with -z."""
    return [Path(os.fsdecode(name)) for name in output.split(b"\0")[:-1]]
