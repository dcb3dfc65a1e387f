"""The repository as it was at a commit, with its submodules and symbolic links."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.git import find_ignore_rule, parse_paths, run_git

SYMLINK_MODE, SUBMODULE_MODE = b"120000", b"160000"


class Repository(NamedTuple):
    directory: Path
    commit: str
    index_file: Path
    """A temporary index that holds the commit's tree."""


def find_merge_base(root: Path, ref: str) -> str:
    """Return the commit at which HEAD diverged from `ref`."""
    try:
        return run_git(root, "merge-base", "--end-of-options", ref, "HEAD").decode().strip()
    except OverfitError as error:
        if run_git(root, "rev-parse", "--is-shallow-repository").strip() == b"true":
            raise OverfitError(
                f"this clone is shallow, and lacks the commit at which HEAD left {ref}. Run "
                "git fetch --unshallow, or check out with fetch-depth: 0 (GIT_DEPTH: 0 on GitLab)"
            ) from None
        raise OverfitError(f"cannot find where HEAD left {ref} ({error})") from None


class GitSnapshot:
    """A mirror of the file system in `temp_directory`; files are checked out on demand.

    Symbolic links are checked out first, so a mirrored path resolves as it did at the commit.
    """

    def __init__(self, root: Path, commit: str, temp_directory: Path) -> None:
        self._root, self._temp_directory = root, temp_directory.resolve()
        self._mirror = self._temp_directory / "files"
        self._files: dict[Repository, set[Path]] = {}
        self._unreadable: dict[Path, str] = {}
        self._add_repository(root, commit)

    def to_mirror_path(self, path: Path) -> Path:
        if path.is_relative_to(self._mirror):
            return path
        return self._mirror / path.relative_to(path.anchor)

    def resolve_path(self, path: Path) -> Path:
        """Return the real path to which `path`, real or mirrored, resolved at the commit."""
        resolved = self.to_mirror_path(path).resolve()
        if resolved.is_relative_to(self._mirror):
            return Path(self._root.anchor, resolved.relative_to(self._mirror))
        return resolved

    def list_files(self, path: Path) -> list[Path]:
        """Return the committed files at or below `path`; raise if its submodule is unreadable."""
        target = self.resolve_path(path)
        for directory, message in self._unreadable.items():
            if target.is_relative_to(directory):
                raise OverfitError(message)
        for files in self._files.values():
            if target in files:
                return [target]
        prefix = f"{target}{os.sep}"
        return [f for files in self._files.values() for f in files if str(f).startswith(prefix)]

    def check_out_path(self, path: Path) -> Path:
        """Check out the files at or below `path`, and return its path in the mirror."""
        requested = set(self.list_files(path))
        for repository, files in self._files.items():
            self._check_out_files(repository, requested & files)
        return self.to_mirror_path(self.resolve_path(path))

    def read_bytes(self, path: Path) -> bytes:
        """Read `path` at the commit, or from the working tree if it is not versioned."""
        source = self.check_out_path(path) if self.is_versioned(path) else self.resolve_path(path)
        return source.read_bytes()

    def is_versioned(self, path: Path) -> bool:
        """Return whether `path` is committed, or is in the repository and not ignored."""
        target = self.resolve_path(path)
        return bool(self.list_files(path)) or (
            target.is_relative_to(self._root) and not find_ignore_rule(self._root, [target])
        )

    def iter_changed_files(self, pattern: str) -> Iterator[Path]:
        """Yield the files matching `pattern` that are changed or untracked in the working tree."""
        for directory, commit, _ in self._files:
            diff = ("diff", "--name-only", "--no-renames", "-z", commit)
            untracked = ("ls-files", "-z", "--others", "--exclude-standard")
            for command in (diff, untracked):
                names = parse_paths(run_git(directory, *command, "--", pattern))
                yield from (directory / name for name in names)

    def _add_repository(self, directory: Path, commit: str) -> None:
        index = self._temp_directory / f"index-{len(self._files)}"
        repository = Repository(directory, commit, index)
        run_git(directory, "read-tree", commit, index=index)
        files, links = self._files.setdefault(repository, set()), set[Path]()
        output = run_git(directory, "ls-files", "--stage", "-z", index=index)
        for line in output.split(b"\0")[:-1]:
            metadata, name = line.split(b"\t", 1)
            (mode, object_id, _), path = metadata.split(), directory / os.fsdecode(name)
            if mode == SUBMODULE_MODE:
                self._add_submodule(path, object_id.decode())
            else:
                (links if mode == SYMLINK_MODE else files).add(path)
        self._check_out_files(repository, links)

    def _add_submodule(self, path: Path, commit: str) -> None:
        try:
            if not (path / ".git").exists():
                raise OverfitError("it is not checked out")
            self._add_repository(path, commit)
        except OverfitError as error:
            self._unreadable[path] = (
                f"submodule {path.relative_to(self._root).as_posix()} lacks commit {commit[:8]} "
                f"({error}); check it out with its history"
            )

    def _check_out_files(self, repository: Repository, files: set[Path]) -> None:
        # Unlike `git archive`, this ignores export-ignore. Unlike `git show`, it supports Git LFS.
        if files:
            root, _, index = repository
            names = b"\0".join(os.fsencode(file.relative_to(root).as_posix()) for file in files)
            prefix = f"--prefix={self.to_mirror_path(root).as_posix()}/"
            command = ("checkout-index", "--force", "-z", "--stdin", prefix)
            run_git(root, *command, index=index, stdin=names)
