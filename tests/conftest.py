import gc
import json
import os
import pkgutil
import shutil
import subprocess
import textwrap
from functools import cache
from importlib import import_module
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

import pytest_overfit
from pytest_overfit.cli.main import main

# pytester forgets modules imported during an in-process run, and NumPy cannot be imported twice.
for module in pkgutil.walk_packages(pytest_overfit.__path__, "pytest_overfit."):
    if not module.name.endswith("__main__"):
        import_module(module.name)
for name in (
    "numpy.ma",
    "matplotlib.backends.backend_svg",
    "sklearn.cluster",
    "PIL.PngImagePlugin",
):
    import_module(name)

PRELUDE = '''\
import os
import numpy as np
import pandas as pd
import pytest

claim = pytest.mark.assert_not_overfit

def make_noise(seed, t=0.0, n=500):
    """Returns whose t-statistic is exactly t."""
    x = np.random.default_rng(seed).standard_normal(n)
    return ((x - x.mean()) / x.std() + t / n**0.5) / 100

def add_dates(values, start="2015-01-01"):
    return pd.Series(values, pd.bdate_range(start, periods=len(values)))

def make_trial(i):
    """Trial 7 would pass alone, and fails among 20."""
    return make_noise(i, 2.3 if i == 7 else 0.0)
'''
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
SWEEP = """
@claim
@pytest.mark.parametrize("i", range(20))
def test_sweep(strategy_trials, i):
    strategy_trials.record(make_trial(i))
"""


def pytest_collection_finish():
    # pytest collects garbage at the end of each in-process run, and would scan every module.
    gc.freeze()


class Repo:
    """A strategy repository in a temporary directory."""

    def __init__(self, pytester, capsys):
        self.pytester, self.path, self._capsys = pytester, pytester.path, capsys
        self.write("pytest.ini", "[pytest]\n")

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def write_tests(self, source, name="test_it.py"):
        return self.write(name, PRELUDE + textwrap.dedent(source))

    def write_sweep(self, old="", new="", name="test_it.py"):
        assert old in SWEEP
        return self.write_tests(SWEEP.replace(old, new) if old else SWEEP, name)

    def write_policy(self, text):
        return self.write("overfit.yaml", text)

    def run(self, *args, isolated=False):
        """Run pytest. The result has the JSON `report`, and its first `claim`."""
        file = self.path / "report.json"
        file.unlink(missing_ok=True)
        isolated = isolated or "-n" in args
        run = self.pytester.runpytest_subprocess if isolated else self.pytester.runpytest_inprocess
        result = run(f"--overfit-json={file}", *args)
        return self._attach_report(result, file, result.stdout.str() + result.stderr.str())

    def run_cli(self, *args):
        self._capsys.readouterr()
        file = self.path / "report.json"
        file.unlink(missing_ok=True)
        extra = ["--json", str(file)] if args[0] == "check" else []
        code = main([*map(str, args), *extra])
        out, err = self._capsys.readouterr()
        result = pytest.RunResult(code, out.splitlines(), err.splitlines(), 0)
        return self._attach_report(result, file, out + err)

    def run_git(self, *args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        process = subprocess.run(
            ["git", *identity, *args], cwd=self.path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout.strip()

    def commit(self):
        if not (self.path / ".git").exists():
            self.run_git("init", "-b", "main")
            self.write(".gitignore", "report.json\n__pycache__\nstdout\nstderr\nrunpytest-*\n")
        self.run_git("add", "-A")
        self.run_git("commit", "--allow-empty", "-m", "work")

    def list_ledger_files(self, pattern="*.*"):
        return sorted((self.path / ".overfit").rglob(pattern))

    @staticmethod
    def _attach_report(result, file, text):
        result.text = " ".join(text.split())
        result.report = json.loads(file.read_text()) if file.exists() else None
        result.claim = next(iter(result.report["claims"]), None) if result.report else None
        return result


@pytest.fixture(scope="session", autouse=True)
def cached_distributions():
    """Parse each installed distribution once. Every in-process run of pytest reads them all."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("entry_points", "files"):
            read = getattr(PathDistribution, name).fget
            cached = cache(lambda path, read=read: read(PathDistribution(path)))
            patch.setattr(
                PathDistribution, name, property(lambda self, get=cached: get(self._path))
            )
        yield


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep the outbox of each ledger out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def repo(pytester, capsys, monkeypatch):
    # A file rewritten within a second, at the same size, must not run from stale bytecode.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    for variable in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(variable)
    # A new process takes seconds. `test_approve_reruns_the_tests` uses a real one.
    monkeypatch.setattr(
        "pytest_overfit.cli.decide.run_pytest",
        lambda arguments, _: pytester.runpytest_inprocess(*arguments).ret,
    )
    return Repo(pytester, capsys)


@pytest.fixture
def open_page():
    """Open a file in a browser, and require that it is self-contained, fits and prints."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    def open_file(path, width):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": width, "height": 800})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url[:5]))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        assert (errors, set(requests) <= {"file:", "data:"}) == ([], True)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.pdf().startswith(b"%PDF")
        return page

    with sync_playwright() as playwright:
        yield open_file


def flatten_report(value, path=""):
    """Yield `(path, leaf)` for each scalar and each empty container of a JSON document."""
    if isinstance(value, dict | list) and value:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_report(child, f"{path}/{key}")
    else:
        yield path, value


@pytest.fixture
def assert_matches_golden():
    """Compare a JSON report with the one in `tests/golden/<name>`."""

    def assert_matches(report, name):
        golden = json.loads((Path(__file__).parent / "golden" / name).read_text())
        actual, expected = (
            dict(flatten_report(document | {"provenance": None})) for document in (report, golden)
        )
        # Simulation runs in float32, whose rounding depends on the BLAS kernel.
        assert actual.keys() == expected.keys()
        for path, leaf in expected.items():
            is_float = isinstance(leaf, float)
            assert actual[path] == (
                pytest.approx(leaf, rel=1e-3, abs=1e-6) if is_float else leaf
            ), path

    return assert_matches
