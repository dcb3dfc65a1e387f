import pytest

from pytest_overfit.inputs.conversion import to_trials
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.recorder import Recorder


class InMemoryRecorder(Recorder):
    def __init__(self):
        super().__init__(None, {})
        self.recordings = []

    def _store(self, recordings):
        self.recordings += recordings

    @property
    def trials(self):
        return [recording.trial for recording in self.recordings]


@pytest.fixture
def recorder():
    return InMemoryRecorder()


@pytest.fixture
def read_file(tmp_path):
    def write_and_read(content, name="returns.csv", equity=False, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return to_trials(tmp_path / name, equity=equity, options=FileOptions(**options))

    return write_and_read
