"""`trtfleet recommender train` and `trtfleet recommender evaluate`."""

from __future__ import annotations

import argparse
import logging

from trtfleet.cli.output import add_format_option, comma_separated, print_rows

logger = logging.getLogger(__name__)


def _counts(text: str) -> list[int]:
    if not all(word.isdecimal() for word in comma_separated(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts such as 0,5,10")
    return [int(word) for word in comma_separated(text)]


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    train = actions.add_parser("train", help="train on result folders, on the CPU")
    evaluate = actions.add_parser("evaluate", help="score it on devices and models left out")
    for action in (train, evaluate):
        action.add_argument("folders", nargs="+", metavar="DIR", help="a folder of results")
        action.add_argument(
            "--epochs",
            type=int,
            default=500,
            metavar="N",
            help="how long to train the classifier; 0 leaves it out (default: 500)",
        )
        add_format_option(action)
    train.add_argument("--out", required=True, metavar="DIR", help="where to save it")
    train.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)"
    )
    evaluate.add_argument(
        "--seeds",
        type=int,
        default=10,
        metavar="N",
        help="how many random draws of rows to average (default: 10)",
    )
    evaluate.add_argument(
        "--rows",
        type=_counts,
        default=[0, 5, 10],
        metavar="A,B",
        help="how many rows of the left-out device it may see (default: 0,5,10)",
    )
    evaluate.add_argument(
        "--leave-out",
        type=comma_separated,
        default=["device", "model"],
        metavar="A,B",
        help="what to leave out in turn: device, model or both (the default)",
    )


def execute(arguments: argparse.Namespace) -> int:
    return _train(arguments) if arguments.action == "train" else _evaluate(arguments)


def _train(arguments: argparse.Namespace) -> int:
    import pandas as pd

    from trtfleet.recommender import train

    summary = train(
        *arguments.folders, out=arguments.out, epochs=arguments.epochs, seed=arguments.seed
    )
    models = "one model" if summary.models == 1 else f"{summary.models} models"
    source = f"{summary.rows} rows of {models} from {', '.join(summary.device_types)}"
    logger.info("Trained on %s, and saved in %s.", source, arguments.out)
    accuracies = summary.classifier_accuracies
    scores = pd.DataFrame(list(accuracies.items()), columns=["classifier_head", "accuracy"])
    if accuracies or arguments.format != "table":
        print_rows(scores.assign(held_out_rows=summary.held_out_rows), arguments.format)
    return 0


def _evaluate(arguments: argparse.Namespace) -> int:
    from trtfleet.recommender import evaluate

    scores = evaluate(
        *arguments.folders,
        seeds=arguments.seeds,
        rows_on_device=arguments.rows,
        leave_out=arguments.leave_out,
        epochs=arguments.epochs,
    )
    print_rows(scores.round(3) if arguments.format == "table" else scores, arguments.format)
    means = scores[(scores["device_type"] == "mean") & (scores["left_out"] == "device")]
    regrets = means.groupby("method")["regret"].mean().filter(["predictor", "classifier"]).dropna()
    if len(regrets) == 2:
        logger.info(
            "Mean regret on a new device: predictor %.3f, classifier %.3f. "
            "For these rows, use `recommend --method %s`.",
            regrets["predictor"],
            regrets["classifier"],
            regrets.idxmin(),
        )
    return 0
