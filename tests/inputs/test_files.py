"""Each file variant gives the same trials as the reference CSV, or a specific error."""

import gzip

import numpy as np
import pandas as pd
import pytest

from pytest_overfit import OverfitError
from pytest_overfit.inputs.conversion import to_trials

DAYS = pd.bdate_range("2020-01-01", periods=40, name="date")
FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(0, 0.01, (40, 3)).round(6), DAYS, ["café", "b", "c"]
)
FRAME.iloc[:3, 1] = np.nan
REFERENCE_CSV = FRAME.to_csv()
HEADER, *ROWS = REFERENCE_CSV.splitlines()
LONG = FRAME.reset_index().melt("date", var_name="trial", value_name="return").dropna()
UNDATED = FRAME.reset_index(drop=True)


def format_csv(date_format):
    return FRAME.to_csv(date_format=date_format)


def serialize_trials(trials, with_names=True):
    return sorted(
        (t.label * with_names, t.series.values.round(9).tobytes(), t.series.to_bytes()[1])
        for t in trials
    )


CSV_VARIANTS = {
    "a name in both Unicode forms": LONG.to_csv(index=False).replace("\u00e9", "e\u0301", 9),
    "units under one name": "\n".join([HEADER, ",,,bp", *ROWS]),
    "semicolons": FRAME.to_csv(sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(decimal=","),
    "tabs": FRAME.to_csv(sep="\t"),
    "byte-order mark": REFERENCE_CSV.encode("utf-8-sig"),
    "utf-16": REFERENCE_CSV.encode("utf-16"),
    "windows-1252": REFERENCE_CSV.encode("cp1252"),
    "crlf": REFERENCE_CSV.replace("\n", "\r\n"),
    "empty rows": "\n".join(["", HEADER, *ROWS[:9], ",,,", "", *ROWS[9:], ""]),
    "title": "Backtests, 2020\n2024-05-06\n\n" + REFERENCE_CSV,
    "footer": REFERENCE_CSV + "Total,1,2,3\nSource: our own\n",
    "padding": REFERENCE_CSV.replace(",", " , "),
    "trailing commas": REFERENCE_CSV.replace("\n", ",\n"),
    "NA": FRAME.to_csv(na_rep="NA"),
    "#N/A": FRAME.to_csv(na_rep="#N/A"),
    "percent": FRAME.to_csv(float_format=lambda x: f"{100 * x:.4f}%"),
    "brackets": FRAME.to_csv(float_format=lambda x: f"({-x:f})" if x < 0 else f"{x:f}"),
    "newest first": FRAME[::-1].to_csv(),
    "unnamed dates": FRAME.rename_axis(None).to_csv(),
    "R row names": REFERENCE_CSV.removeprefix("date,"),
    "row numbers too": FRAME.reset_index().to_csv(),
    "dates last": FRAME.reset_index().iloc[:, ::-1].to_csv(index=False),
    "remarks": FRAME.assign(note="fine").to_csv(),
    "yyyymmdd": format_csv("%Y%m%d"),
    "day first": format_csv("%d.%m.%Y"),
    "month first": format_csv("%m/%d/%y"),
    "year first, two digits": format_csv("%y-%m-%d"),
    "unix times": FRAME.set_axis(pd.Index(DAYS.as_unit("s").asi8, name="when")).to_csv(),
    "more date columns": FRAME.reset_index()
    .assign(year=2020, run_date="2024-01-01")
    .iloc[:, ::-1]
    .to_csv(index=False),
    "shuffled row numbers": FRAME.reset_index()
    .sample(frac=1, random_state=0)
    .set_axis([3, 5] * 20)
    .to_csv(),
    "month name": format_csv("%d-%b-%Y"),
    "long month": format_csv("%B %d, %Y"),
    "with zone": FRAME.tz_localize("Asia/Tokyo").to_csv(),
    "excel serials": FRAME.set_axis((DAYS - pd.Timestamp("1899-12-30")).days).to_csv(),
    "long": LONG.to_csv(index=False),
    "long, with positions": LONG.assign(
        side=np.where(LONG["return"] > 0, "long", "short")
    ).to_csv(),
    "long, reordered": LONG.sort_values("date").iloc[::-1, ::-1].to_csv(),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variant_matches_reference(read_file, content):
    assert serialize_trials(read_file(content)) == serialize_trials(to_trials(FRAME))


@pytest.mark.parametrize(
    "content",
    [
        UNDATED.to_csv(),
        UNDATED[::-1].to_csv(),
        UNDATED.to_csv(index=False, header=False),
        UNDATED.set_axis(range(3), axis=1).to_csv(),
        UNDATED.set_axis(range(3), axis=1).to_csv(index=False),
        UNDATED.set_axis(pd.MultiIndex.from_arrays([[5, 5, 9], [20, 50, 20]]), axis=1).to_csv(
            index=False
        ),
        UNDATED.set_axis([10, 20, 50], axis=1).to_csv(index=False),
        pd.concat([UNDATED, UNDATED.sum().to_frame().T]).to_csv(index=False),
        pd.concat([UNDATED, UNDATED.sum().to_frame().T], ignore_index=True).to_csv(),
        "Backtest,of May\n" + UNDATED.set_axis(["carry", 10, 20], axis=1).to_csv(index=False),
        UNDATED.set_axis(pd.MultiIndex.from_product([["sma"], [5, 10, 20]]), axis=1)
        .rename_axis(columns=["model", "window"])
        .to_csv(),
        pd.concat([UNDATED, UNDATED.sum().round(4).to_frame().T]).to_csv(index=False),
    ],
)
def test_row_numbers_numeric_headers_and_totals_are_not_returns(read_file, content):
    assert serialize_trials(read_file(content), with_names=False) == serialize_trials(
        to_trials(UNDATED), with_names=False
    )


def test_gzip_parquet_excel_and_directory_match_reference(read_file, tmp_path):
    expected = serialize_trials(to_trials(FRAME))
    assert (
        serialize_trials(read_file(gzip.compress(REFERENCE_CSV.encode()), "r.csv.gz")) == expected
    )
    assert serialize_trials(read_file(FRAME.to_parquet(), "r.parquet")) == expected
    assert serialize_trials(read_file(LONG.to_parquet(), "r.parquet")) == expected
    FRAME.to_excel(tmp_path / "r.xlsx", startrow=2, startcol=1)
    assert serialize_trials(to_trials(tmp_path / "r.xlsx")) == expected
    (directory := tmp_path / "runs").mkdir()
    for name in FRAME:
        FRAME[name].rename("ret").to_csv(directory / f"{name}.csv")
    assert serialize_trials(to_trials(directory), with_names=False) == serialize_trials(
        to_trials(FRAME), with_names=False
    )
    assert len({trial.name for trial in to_trials(directory)}) == 3


def test_staggered_trials_with_month_like_names_are_parsed(read_file):
    staggered = {"Decile 1": FRAME.c[:20], "market2": FRAME.c[18:], "Dec3": FRAME.c[30:]}
    rows = pd.concat(staggered, names=["which"]).rename("perf")
    assert serialize_trials(read_file(rows.to_csv())) == serialize_trials(to_trials(staggered))
    assert serialize_trials(read_file(pd.DataFrame(staggered).to_csv())) == serialize_trials(
        to_trials(staggered)
    )


def test_yyyymm_dates_and_multiindex_headers_are_parsed(read_file, tmp_path):
    monthly = FRAME.set_axis(pd.period_range("1999-01", periods=40, freq="M").strftime("%Y%m"))
    assert str(read_file(monthly.to_csv())[0].series.dates.astype("M8[ns]")[12]).startswith(
        "2000-01"
    )
    levels = pd.MultiIndex.from_tuples([(5, 50), (5, 60), (9, 50)], names=["fast", "slow"])
    grid = FRAME.set_axis(levels, axis=1)
    grid.to_excel(tmp_path / "grid.xlsx")
    assert serialize_trials(to_trials(tmp_path / "grid.xlsx")) == serialize_trials(to_trials(grid))
    assert serialize_trials(read_file(grid.to_csv())) == serialize_trials(to_trials(grid))
    assert serialize_trials(read_file(grid.rename_axis(None).to_csv())) == serialize_trials(
        to_trials(grid)
    )


MONTHLY = FRAME.set_axis(pd.date_range("2001", periods=40, freq="MS"))
STACKED = REFERENCE_CSV + "\nAnnual\n" + REFERENCE_CSV


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        (MONTHLY.to_csv(date_format="%d/%m/%Y"), "--date-order", {"date_order": "dmy"}, MONTHLY),
        (STACKED, "row 43.*--block", {"block": 2}, FRAME),
        (FRAME.fillna(-99.99).to_csv(), "row 2, column 'b'.*--missing", {"missing": -99.99}, FRAME),
    ],
)
def test_ambiguity_error_names_the_resolving_option(read_file, content, message, options, expected):
    with pytest.raises(OverfitError, match=message):
        read_file(content)
    assert serialize_trials(read_file(content, **options)) == serialize_trials(to_trials(expected))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "r.csv", "is empty"),
        (HEADER, "r.csv", "no column of numbers"),
        (
            REFERENCE_CSV.replace(ROWS[5], "2020-01-08,0.1,oops,0.1"),
            "r.csv",
            "row 7, column 'b': 'oops' is not a number",
        ),
        (
            REFERENCE_CSV.replace(ROWS[5], "2020-01-08,0.1,inf,0.1"),
            "r.csv",
            "row 7, column 'b': inf is infinite",
        ),
        (REFERENCE_CSV.replace("2020-01-08", "2020-13-45"), "r.csv", "row 7, column 'date'"),
        (REFERENCE_CSV.replace("2020-01-08", ""), "r.csv", "row 7, column 'date'"),
        (REFERENCE_CSV.replace("2020-01-08", "2020-01-07"), "r.csv", "row 7.*repeated date"),
        (REFERENCE_CSV.replace(ROWS[5], ROWS[5] + ",0.5"), "r.csv", "row 7, column 5"),
        (format_csv("%m.%Y"), "r.csv", "column 'date'.*not a date"),
        (format_csv("%m%d%Y"), "r.csv", "column 'date'.*not a date"),
        (FRAME.assign(held=[0, 1] * 20).to_csv(), "r.csv", "'held'.*--column"),
        (
            pd.concat([FRAME.b.reset_index(), FRAME.c.shift(9, "D").reset_index()], axis=1).to_csv(
                index=False
            ),
            "r.csv",
            "second column of dates",
        ),
        (LONG.to_csv(index=False).replace(",b,", ",B,", 1), "r.csv", "another spelling"),
        (LONG.to_csv(index=False).replace(",b,", ",*b*,", 1), "r.csv", "another spelling"),
        (FRAME.T.to_csv(), "r.csv", "transpose"),
        (FRAME.add(1).cumprod().to_csv(), "r.csv", "--equity"),
        (bytes(range(256)) * 9, "r.csv", "r.csv"),
        (REFERENCE_CSV, "r.csv.gz", "cannot read"),
        (REFERENCE_CSV, "r.parquet", "not a readable Parquet"),
        (REFERENCE_CSV, "r.xlsx", "not a readable Excel"),
    ],
    ids=lambda value: None if len(value) < 50 else "",
)
def test_invalid_file_error_names_the_location(read_file, content, name, message):
    with pytest.raises(OverfitError, match=message):
        read_file(content, name)


def test_excel_formula_error_is_rejected(tmp_path):
    cells = FRAME.astype(object)
    cells.iloc[5, 2] = "#N/A"
    cells.to_excel(tmp_path / "r.xlsx")
    assert len(to_trials(tmp_path / "r.xlsx")[2].series.values) == len(FRAME) - 1
    cells.iloc[5, 2] = "#DIV/0!"
    cells.to_excel(tmp_path / "r.xlsx")
    with pytest.raises(OverfitError, match="row 7, column 'c': '#DIV/0!' is not a number"):
        to_trials(tmp_path / "r.xlsx")


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "cell_text", "header"),
    [
        (slice(0, 1), [2], "#DIV/0!", False),
        (slice(0, 9), [2], "#WERT!", True),
        (slice(0, 1), [2], "warm-up", True),
        (slice(0, 9), [2], "warm-up", False),
        (slice(0, 30), [2], "#DIV/0!", True),
        (slice(0, 9), [0, 1, 2], "#NAME?", True),
        (slice(30, 40), [0, 1, 2], "#VALUE!", True),
    ],
)
def test_malformed_undated_rows_are_not_skipped(read_file, rows, columns, cell_text, header, index):
    cells = UNDATED.astype(object)
    cells.iloc[rows, columns] = cell_text
    with pytest.raises(OverfitError, match="is not a number"):
        read_file(cells.to_csv(index=index, header=header))


def test_totals_row_is_detected_after_leading_zeros(read_file):
    table = pd.concat([pd.DataFrame(0.0, range(200), UNDATED.columns), UNDATED], ignore_index=True)
    summed = pd.concat([table, table.sum().to_frame().T]).to_csv(index=False)
    assert serialize_trials(read_file(summed)) == serialize_trials(to_trials(table))


def test_appended_totals_row_is_skipped_and_means_row_is_rejected(read_file):
    totals, means = (
        pd.concat([UNDATED, UNDATED.agg(aggregate).to_frame().T]) for aggregate in ("sum", "mean")
    )
    assert serialize_trials(read_file(totals.to_csv())) == serialize_trials(to_trials(UNDATED))
    with pytest.raises(OverfitError, match="row 42, column 1: the row numbers start again"):
        read_file(means.to_csv())


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(OverfitError, match="past the limit"):
        to_trials(tmp_path / "huge.csv")
