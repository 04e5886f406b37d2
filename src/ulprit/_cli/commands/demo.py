"""Run four real checks that need no files.

Exits with 0 if each comes out as described, and with 1 if not.
"""

import argparse

from ulprit._errors import UsageError
from ulprit._results import plain
from ulprit._results.verdict import EXIT_STATUS, Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    try:
        from ulprit._cli.scenes import play
    except ModuleNotFoundError as error:
        raise UsageError(f"demo needs {error.name}: install ulprit with its [torch] extra.") from None

    checks = []
    for number, (scene, report) in enumerate(play(), 1):
        checks.append(
            {
                "title": scene.title,
                "as_described": report.verdict in scene.described,
                "report": report.to_dict(),
            }
        )
        if not options.json:
            print(f"{number}. {scene.title}\n   {scene.story}\n\n{report}\n", flush=True)
    surprises = [str(check["title"]) for check in checks if not check["as_described"]]
    verdict = Verdict.BUG if surprises else Verdict.ROUNDING
    if options.json:
        print(plain.to_json({"verdict": verdict, "checks": checks}))
    else:
        print(
            f"Not as described: {'; '.join(surprises)}."
            if surprises
            else f"All {len(checks)} came out as described."
        )
    return EXIT_STATUS[verdict]
