"""Look inside one run, or several side by side. Writes PNGs and analysis.json.

    python analyze.py runs/tiny-codi-seed0 runs/tiny-pmps-seed0

docs/analysis.md says how to read each figure.
"""

import random
from pathlib import Path

from pmps.analysis import probes
from pmps.data import sources
from pmps.errors import UserError, one_line_errors
from pmps.flags import Parser, add_run_flags, given_settings, positive
from pmps.run.files import read_metrics, write_json
from pmps.run.folder import read_config, read_settings, stage_folders
from pmps.run.models import load_model
from pmps.run.stages import joined_metrics


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description="Analyse the latents and training curves of one or more runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders written by train.py")
    parser.add_argument(
        "--data", metavar="NAME_OR_FILE", help="the questions (default: the first run's first test set)"
    )
    parser.add_argument(
        "--limit", type=positive, metavar="N", help="a random sample of N questions; the paper takes 100"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of that sample (default: 0)")
    parser.add_argument("--out", type=Path, help="where to write (default: RUN/analysis, or ./analysis for several)")
    add_run_flags(parser, [])
    args = parser.parse_args(arguments)
    changes = given_settings(args, leave_out=("data", "seed", "out"))

    with one_line_errors(out_of_memory="use --device cpu"):
        settings = {folder: read_settings(folder, **changes) for folder in args.runs}  # all are checked first
        first = settings[args.runs[0]]
        if not (args.data or first.test):
            raise UserError(f"{args.runs[0]} names no test set: give --data")
        columns = first.columns()
        problems = sources.load(args.data or first.test[0], "test", columns)
        columns.check(typed=set(changes))
        problems = random.Random(args.seed).sample(problems, min(args.limit or len(problems), len(problems)))
        out = args.out or (args.runs[0] / "analysis" if len(args.runs) == 1 else Path("analysis"))

        distinct = len({folder.resolve().name for folder in args.runs}) == len(args.runs)
        folders = {folder.resolve().name if distinct else str(folder): folder for folder in args.runs}
        results = {
            name: probes.measure(load_model(folder, **changes), problems, settings[folder].group_size)
            for name, folder in folders.items()
        }
        write_json(out / "analysis.json", results)
        for name, result in results.items():
            print(f"{name}: {probes.headline(result)}")
            if "prototypes" in result and read_config(folders[name])["format"] == 1:
                print(f"{name}: its prototypes were trained under version 0.1's loss, but are read here under today's")

        from pmps.analysis import plots  # matplotlib is slow to import

        logs = {name: read_metrics(run) or joined_metrics(stage_folders(run)) for name, run in folders.items()}
        plots.draw_all(results, logs, out)
        print(f"The figures and analysis.json are in {out}")


if __name__ == "__main__":
    main()
