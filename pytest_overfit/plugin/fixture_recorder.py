"""The recorder that `strategy_trials` and `strategy_trials_factory` provide."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_overfit.inputs.recorder import Recorder
from pytest_overfit.plugin.tracking import CallSite
from pytest_overfit.trials.model import DEFAULT_MAX_RERUNS, Recording
from pytest_overfit.utils.errors import OverfitError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from pytest_overfit.placebo.replay import Grid
    from pytest_overfit.placebo.runner import Output, Search, Strategy
    from pytest_overfit.plugin.replays import PendingSearch

# The number of trials recorded in this process, by call site and explicit family.
_TRIAL_COUNTS_KEY = pytest.StashKey[Counter[tuple[CallSite, str | None]]]()


class FixtureRecorder(Recorder):
    def __init__(
        self,
        family: str | None,
        params: Mapping[str, Any],
        send: Callable[[list[Recording]], None],
        site: CallSite,
    ) -> None:
        super().__init__(family, params, site.options.config.pluginmanager.get_plugins())
        self._send_recordings, self._site = send, site
        self._trial_counts = site.options.config.stash.setdefault(_TRIAL_COUNTS_KEY, Counter())
        self._searches: list[PendingSearch] = []
        self._last_recordings: list[Recording] = []

    def replay(
        self,
        strategy: Strategy,
        prices: Any = None,
        *,
        returns: Any = None,
        output: Output = "returns",
        columns: Any = None,
        known_in_advance: Any = None,
        params: Mapping[str, Any] | None = None,
        grid: Grid | None = None,
        search: Search | None = None,
        turnover: Strategy | None = None,
        net: bool = False,
        executor: Executor | None = None,
        max_reruns: int = DEFAULT_MAX_RERUNS,
        name: str | None = None,
        family: str | None = None,
        selected: bool | Mapping[str, Any] = False,
    ) -> None:
        """Record `strategy(prices, **parameters)`, and rerun it on placebo markets.

        Parameters
        ----------
        strategy, turnover : callable
            Take the same arguments, and return each period's return and traded amount.
        prices, returns : array, pandas or Polars series or frame, or dict of those
            The asset prices, or else the asset returns.
        output : {"returns", "weights"}
            What the strategy returns. Weights are as for `record`.
        columns : optional
            The price columns, if they cannot be inferred from their names.
        known_in_advance : optional
            The columns whose future values are known, such as announced dividends.
        params, grid : mapping, optional
            The strategy's parameters, and lists of values. Each combination in `grid` is a trial,
            and the best is replayed.
        search : callable, optional
            Finds the parameters from the prices. It is rerun in full and counts as one trial.
        executor, max_reruns : optional
            The executor for the reruns, and the maximum number of reruns of `search`.
        name, family, selected, net : optional
            As in `record`. With `grid`, `selected` may be the combination to replay.

        Raises
        ------
        OverfitError
            If the arguments are invalid.
        """
        # Deferred, because tests that only call `record` do not need these imports.
        from pytest_overfit.placebo.replay import ReplayRequest
        from pytest_overfit.plugin.replays import PendingSearch, ReplayRunner

        request = ReplayRequest.from_arguments(
            strategy,
            prices,
            returns=returns,
            output=output,
            columns=columns,
            known_in_advance=known_in_advance,
            root=self._site.options.root,
            params=params,
            grid=grid,
            search=search,
            turnover=turnover,
            executor=executor,
            max_reruns=max_reruns,
            name=name,
            net=net,
            selected=selected if isinstance(selected, Mapping) else None,
        )
        family = family if family is not None else self.family
        runner = ReplayRunner(self._site, family, self._trial_counts)
        trials, index, backtest = runner.run_request(request)
        trials = [trial._replace(params=self._merge_params(trial.params)) for trial in trials]
        self._submit(trials, index if selected else None, family, None, False)
        if search:
            for pending in self._searches:
                if runner.extend_search(pending, executor):
                    self._send_recordings([pending.recording])
            self._searches.append(
                PendingSearch(self._last_recordings[0], backtest, request.max_reruns)
            )

    def _store(self, recordings: list[Recording]) -> None:
        self._send_recordings(recordings)
        self._last_recordings = recordings[-1:]
        self._trial_counts.update((self._site, recording.family) for recording in recordings)

    def __reduce__(self) -> NoReturn:
        raise OverfitError(
            "strategy_trials cannot be sent to another process. Return the returns to the test, "
            "or send Ledger(path).recorder()"
        )
