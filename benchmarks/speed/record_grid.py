"""Measures the whole space in which against_ray_tune.py searches, or resumes doing so.

python benchmarks/speed/record_grid.py --rows DIR
"""

import json
import sys
from pathlib import Path

import sides
from recorded_grid import RecordedGrid, measured_objectives
from serial_trial import points_of

from trtfleet.results import current_rows, load_results

ROWS = sides.HERE / "results/recorded"
# Four batch sizes to each doubling: 104 configurations.
GRID = {
    "precision": ["tf32", "fp16"],
    "batch_size": [
        *(1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28),
        *(32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192),
    ],
    "cuda_graph": [False, True],
}


def load_recorded(folder, backend, grid):
    rows, wanted = current_rows(load_results(folder)), set(map(sides.key_of, points_of(grid)))
    rows = rows[[sides.key_of(json.loads(it)) in wanted for it in rows["config"]]]
    if len(rows) != len(wanted) or set(rows["backend"]) != {backend}:
        sys.exit(f"{folder} lacks one {backend} row for each point of {grid}.")
    return RecordedGrid(rows, measured_objectives(rows))


def main():
    parser = sides.new_parser(__doc__)
    parser.add_argument("--rows", type=Path, required=True, help="the campaign's folder")
    arguments = parser.parse_args()
    job = sides.new_job(arguments, GRID)
    sides.warm_up(job)
    side = sides.run_campaign(job, sides.grid_search(confirm=0), arguments.rows)
    if side["exit_status"] != 0:
        sys.exit(f"Recording ended with status {side['exit_status']}. The same command resumes it.")


if __name__ == "__main__":
    main()
