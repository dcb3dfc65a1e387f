"""Kenneth French's US portfolios and factors, monthly from 1949 to 2017."""

from pathlib import Path

import pytest
from linearmodels.datasets import french

MONTHS = french.load().set_index("dates")
# A team would commit this file.
MONTHS[["MktRF", "SMB", "HML", "Mom"]].to_csv(Path(__file__).with_name("factors.csv"))


@pytest.fixture
def industries():
    return MONTHS.loc[:, "NoDur":"Other"]


@pytest.fixture
def momentum():
    """Last year's winning stocks, less its losers."""
    return MONTHS["Mom"]


@pytest.fixture
def portfolios():
    """Thirty portfolios by industry, size, value and momentum, in excess of the bill rate."""
    return MONTHS.loc[:, "NoDur":].sub(MONTHS["RF"], axis=0)
