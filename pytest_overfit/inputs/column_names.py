"""The roles of columns, and the role that a column name suggests."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from pytest_overfit.inputs.date_parsing import is_date_like
from pytest_overfit.inputs.table import Column

# Words that identify the variant of a trial (net, log, ...), and are excluded from its stem.
TAG_WORDS = {
    "return": "return returns ret rets r change",
    "profit": "pnl pl profit profits",
    "net": "net",
    "gross": "gross",
    "log": "log",
    "excess": "excess active",
    "strategy": "strategy strat portfolio port",
    "percent": "pct percent",
    "bps": "bps",
    "adjusted": "adj adjusted",
    "filler": "daily weekly monthly period total tr simple realized realised ratio rate abs value "
    "amount cum cumulative usd usdt eur gbp",
}
_TAG_BY_WORD = {word: tag for tag, words in TAG_WORDS.items() for word in words.split()}
_RESULT_TAGS = {"return", "profit", "net", "gross", "strategy"}
_SUBSTITUTIONS = [
    (re.compile(pattern), word)
    for pattern, word in [
        (r"(?<=[a-z]{3})(returns?|pnl|value|pct|price|curve|duration)\b", r" \1"),
        (r"\b(p l|pn l|profit (and )?loss)\b", "pnl"),
        (r"\b(after|post|net of|with) (costs?|fees?)\b", "net"),
        (r"\b(before|pre|gross of|without|no) (costs?|fees?)\b", "gross"),
    ]
]
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
# Short names are tickers in any letter case, except for these usual names of strategies.
STRATEGY_WORDS = "sma|ema|rsi|macd|mom|trend|carry|value|algo|model|strat|fast|slow|long|short"
TICKER = re.compile(rf"(?!({STRATEGY_WORDS})$)\^?[a-z]{{1,5}}([-./=][a-z]{{1,4}})?", re.I)
# Names that only a grid of months, a summary or a list of trades has.
LAYOUT_NAME = re.compile(
    r"(?i)jan(uary)?|sharpe.*|total.return.*|win.?rate.*|exit.?(date|time).*|close.date"
)
# Up to this many trials, a table may be the record of one strategy.
MAX_FEW_TRIALS = 3
# Comparing every pair of more columns would take longer than evaluating them.
MAX_PAIRWISE_COLUMNS = 24
NUMBER = re.compile(r"[\d.]+")


class Role(StrEnum):
    """The role of a column. Each value is its description in a note."""

    BENCHMARK = "benchmark"
    MARKET = "the market"
    RATE = "risk-free rate"
    COST = "costs"
    TURNOVER = "turnover"
    DRAWDOWN = "drawdown"
    FLOW = "deposits"
    POSITION = "position"
    COUNT = "count"
    VOLUME = "volume"
    BAR = "price bar"
    PRICE = "price"
    LEVEL = "equity"
    GROSS = "before costs"
    COPY = "another form of a trial"
    DETAIL = "a detail of the account"
    OTHER = "not returns"
    RETURNS = "not levels"
    TEXT = "text"
    UNUSED = "not asked for"


# The first match wins. Patterns apply to the output of `normalize_words`.
ROLE_WORDS = {
    Role.BENCHMARK: "benchmark|bench|bmk|buy (and |n )?hold|buyandhold|buyhold|bnh",
    Role.RATE: "rf|risk free|riskfree|t? ?bills?|libor|sofr|fed funds",
    Role.COST: "((transaction|trading|trade|txn|tx|t|borrow) )?"
    "(costs?|fees?|comm(issions?)?|brokerage|charges|tax(es)?|slippage|swap)|tc|tcosts?",
    Role.TURNOVER: "turnover",
    Role.DRAWDOWN: "(max )?(drawdowns?|draw down|dd|mdd|underwater)( duration)?|peak|hwm"
    "|high water mark",
    Role.FLOW: "deposit(s|ed)?|withdrawals?|contribut(ions?|ed)|invested( capital)?"
    "|(cash |external )?(in|out)?flows?|cashflows?",
    Role.POSITION: "pos|positions?|signals?|weights?|exposure|holdings?|leverage|shares|qty"
    "|quantity|cash",
    Role.COUNT: "(n|num|number of) [a-z]+|n|counts?|trades",
    Role.VOLUME: "volume|vol",
    Role.BAR: "open|high|low|vwap|dividends|stock splits|capital gains",
    Role.MARKET: "market|mkt|index|underlying|(asset|stock|price)(?= (log )?ret)|b h|bh|hodl"
    "|spy|spx|gspc|(sp|s p) 500|qqq|nasdaq|ndx|nifty( 50)?|(csi|hs) 300|msci world|dax|ftse 100",
    Role.PRICE: "close|prices?|precio|preis|prix|prezzo|pre[cç]o",
    Role.LEVEL: "equity( curve)?|nav|balance|wealth|capital|(portfolio|account|total|net) value"
    "|account|cum|cumulative|cumret",
}
_ROLE_PATTERNS = {role: re.compile(rf"\b(?:{words})\b") for role, words in ROLE_WORDS.items()}
_ANY_ROLE = re.compile(rf"\b(?:{'|'.join(ROLE_WORDS.values())})\b")


class ParsedName(NamedTuple):
    role: Role | None
    stem: str
    """The part that identifies the trial: 'sma 5' in `sma_5_net_return` and `sma_5_turnover`."""
    tags: frozenset[str]

    @property
    def is_generic(self) -> bool:
        """Whether it names the table's only result, such as `strategy`, `net` or `daily_return`."""
        return self.role is None and not self.stem and bool(self.tags & _RESULT_TAGS)

    @property
    def is_strategy(self) -> bool:
        """Whether it is `strategy`, `net` or `gross`. Plain `returns` may be the asset's."""
        return not self.stem and bool(self.tags & {"strategy", "net", "gross"})


def rank_name(name: ParsedName) -> tuple[bool, ...]:
    """Return a sort key for the variants of a trial; the highest (net over gross) is evaluated."""
    tags = name.tags
    return (
        "net" in tags,
        "excess" not in tags,
        "strategy" in tags or "gross" in tags,  # Then plain `returns` are the asset's.
        "gross" not in tags,
        "adjusted" in tags,
        name.role is Role.LEVEL and not tags & {"return", "profit"},
        "profit" not in tags,
        "log" not in tags,
    )


def get_header_text(column: Column) -> str:
    return " ".join([column.name, *map(str, column.params.values())]).strip()


@lru_cache(1024)
def normalize_words(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("%", " pct ")
    words = " ".join(_WORD.findall(text)).lower()
    for pattern, word in _SUBSTITUTIONS:
        words = pattern.sub(word, words)
    return words


def parse_name(text: str, *, as_trial: bool = False) -> ParsedName:
    """Split `text` into role, stem and tags. With `as_trial`, role words stay in the stem."""
    words, role = normalize_words(text), None
    if not as_trial and _ANY_ROLE.search(words):
        role = next(role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(words))
        words = _ROLE_PATTERNS[role].sub(" ", words)
    tags = frozenset(_TAG_BY_WORD[word] for word in words.split() if word in _TAG_BY_WORD)
    if role is None and not tags & _RESULT_TAGS:
        return ParsedName(None, words, frozenset())  # `daily` and `monthly` alone are two trials.
    return ParsedName(role, " ".join(w for w in words.split() if w not in _TAG_BY_WORD), tags)


class BenchmarkMatches(NamedTuple):
    confirmed: dict[int, Role]
    ambiguous: list[int]


def find_benchmarks(texts: Mapping[int, str]) -> BenchmarkMatches:
    """Return the benchmarks among `texts`, the column or series names of a table by index."""
    names = {i: parse_name(text) for i, text in texts.items()}
    benchmarks = [i for i, name in names.items() if name.role is Role.BENCHMARK]
    markets = [i for i, name in names.items() if name.role is Role.MARKET and not name.stem]
    others = [i for i in names if i not in benchmarks and i not in markets]
    if not others and not markets:
        return BenchmarkMatches({i: Role.BENCHMARK for i in benchmarks if not names[i].stem}, [])

    # `SPY_buy_and_hold` and `sma_benchmark` name their subject; `beat_benchmark_2` may be a trial.
    stems = {"", *(names[i].stem for i in others)}
    unmatched = [i for i in benchmarks if names[i].stem not in stems]
    unresolved = [i for i in unmatched if parse_name(names[i].stem).role is not Role.MARKET]
    ambiguous = unresolved if len(unresolved) > 1 else []
    confirmed = {i: Role.BENCHMARK for i in benchmarks if i not in ambiguous}
    if not (markets and others):
        return BenchmarkMatches(confirmed, ambiguous)
    if all(TICKER.fullmatch(texts[i]) for i in markets + others):
        # A list of assets, unless it is so short that the others may be `LSTM` and `GRU`.
        if len(others) == 1 or len(markets + others) <= MAX_FEW_TRIALS:
            ambiguous += markets
    elif len(markets) <= len(others) or any(names[i].is_generic for i in others):
        confirmed |= dict.fromkeys(markets, Role.MARKET)
    else:
        ambiguous += markets
    return BenchmarkMatches(confirmed, ambiguous)


def suggests_roles(texts: Sequence[str], *, is_dict: bool = False) -> bool:
    """Return whether the column names `texts` call for more than one trial per column.

    The keys of a dict were written as trial names, so generic ones such as `strategy` do not.
    """
    if len(texts) > MAX_PAIRWISE_COLUMNS:  # A sweep has few distinct names without its numbers.
        texts = re.sub(r"\d+", "0", "\n".join(texts)).split("\n")
    names = set(map(parse_name, set(texts)))
    is_few = len(texts) <= MAX_FEW_TRIALS
    return len(texts) > 1 and (
        any(map(LAYOUT_NAME.fullmatch, set(texts)))
        or len({name.stem for name in names}) < len(names)
        or any(n.role in (Role.BENCHMARK, Role.COST) or (n.role and not n.stem) for n in names)
        or (not is_dict and any(n.is_generic or (is_few and (n.tags or n.role)) for n in names))
    )


def is_sweep(columns: Sequence[Column]) -> bool:
    """Return whether all `columns` are trials: many plain names, or one name with numbers."""
    texts = [get_header_text(column) if column.params else column.name for column in columns]
    templates = {NUMBER.sub("", text) for text in texts[:MAX_PAIRWISE_COLUMNS]}
    is_numbered = len(texts) > 1 and len(templates) == 1
    return (is_numbered or len(texts) > MAX_PAIRWISE_COLUMNS) and not suggests_roles(texts)


def are_row_names(labels: Sequence[str], row_count: int) -> bool:
    """Return whether most `labels` are distinct without their digits, unlike period labels."""
    distinct = {NUMBER.sub("", label) for label in labels if not is_date_like(label)}
    return len(distinct) > max(row_count / 2, MAX_FEW_TRIALS)
