"""Every speed comparison, as ratios within one run, on one thread on both sides.

python -m benchmarks.speed [SECTION ...]
"""

import argparse
import os

os.environ |= dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process would compile the package.

from benchmarks import (
    feature_speed,
    forecasting,
    interface_speed,
    ledger_speed,
    library_speed,
    portfolio,
    reading_speed,
    replay_speed,
)

SECTIONS = {
    section.__name__.removeprefix("time_"): section
    for section in (
        library_speed.time_plain,
        library_speed.time_peers,
        library_speed.time_overfitting,
        library_speed.time_clustering,
        library_speed.time_scaling,
        feature_speed.time_rounds,
        feature_speed.time_weights_in_pytest,
        feature_speed.time_replay_interfaces,
        interface_speed.time_recording,
        interface_speed.time_rerun,
        interface_speed.time_many_claims,
        interface_speed.time_factors,
        interface_speed.time_start_up,
        interface_speed.time_command_line,
        ledger_speed.time_unseeded,
        ledger_speed.time_other_family,
        ledger_speed.time_single_records,
        reading_speed.time_reading_files,
        forecasting.time_forecast_cost,
        portfolio.time_weights,
        portfolio.time_status,
        replay_speed.time_replay_rerun,
        replay_speed.time_replay_scaling,
        replay_speed.time_replay_peers,
        replay_speed.time_replay_in_pytest,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    print("| Job | Beside | Time | Ratio |\n|---|---|---|---|")
    for name in parser.parse_args().sections or SECTIONS:
        for cells in SECTIONS[name]():
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
