"""Exceptions that are shown to users without a traceback."""

from importlib.util import find_spec


class OverfitError(ValueError):
    """Invalid input. The message names the cause.

    Attributes
    ----------
    option
        The keyword argument that resolves the error, such as `"missing"`, if there is one.
    """

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class LedgerError(OverfitError):
    """The ledger cannot be read or written in full."""


class GitError(OverfitError):
    """git cannot be run, or failed."""


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if not all(find_spec(module) for module in modules):
        raise OverfitError(
            f"{feature} needs the '{extra}' extra: reinstall as pytest-overfit[{extra}]"
        )
