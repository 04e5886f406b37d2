"""What a report says beside its verdicts: how tensors were matched, what was assumed, what was left out."""

import collections
from collections.abc import Iterator, Sequence

from ulprit._model import precision
from ulprit._model.cuts import Cut, Grounds
from ulprit._model.judging import Judged, Reading
from ulprit._model.pairing import Paired
from ulprit._results import text
from ulprit._results.model import folded, kind_of
from ulprit._results.verdict import Level
from ulprit._values import arrays


def _matched(cut: Cut) -> str:
    if cut.tensor.name == cut.place.name:
        return ""
    return f"is {cut.place.name}" + ", matched by value" * (cut.grounds is Grounds.VALUE)


def _forms(cut: Cut) -> list[str]:
    parts = cut.tensor.parts
    joined = f"joined from {len(parts)} calls" * (len(parts) > 1)
    return list(filter(None, (cut.layout.said, joined, "cut from a fused tensor" * (len(parts) == 1))))


def matching(cuts: Sequence[Cut]) -> Iterator[str]:
    renamed = [cut for cut in cuts if _matched(cut)]
    for first, *rest in folded(renamed, lambda cut: (kind_of(cut.tensor.name), kind_of(_matched(cut)))):
        alike = f", and so on to {rest[-1].tensor.name}, which is {rest[-1].place.name}" if rest else ""
        yield f"{first.tensor.name} {_matched(first)}{alike}."
    forms = collections.defaultdict(list)
    for cut in cuts:
        for form in _forms(cut):
            forms[form].append(cut.tensor.name)
    for form, names in forms.items():
        yield f"{form[0].upper()}{form[1:]}: {text.listed(names, 3)}."


def assumptions(paired: Paired, results: Sequence[Judged]) -> Iterator[str]:
    if paired.narrowed_to is not None:
        dtype = arrays.dtype_name(paired.narrowed_to)
        yield f"The port's values are {dtype}, so it is held to the model with its weights cast to {dtype}."
    elif precision.is_finer([(cut.array(), cut.view.format) for cut in paired.targets]):
        yield "The port's values are finer than the model's. For a sharper check, pass the model in float32."
    said = {
        Reading.CAST_TABLES: "Passed only with the model's tables cast too, as Module.to casts them. "
        "RoPE's frequencies must stay wide for long sequences",
        Reading.UNROUNDED: "Passed as computed from wider values than were dumped, as fused kernels do",
    }
    for reading, sentence in said.items():
        if names := [one.output.name for one in results if one.reading is reading and one.output.level]:
            yield f"{sentence}: {text.listed(names, 4)}."
    if names := [one.output.name for one in results if one.output.level == Level.WORKING]:
        yield (
            "Beyond the budget of the model as written, but within that of a stable algorithm in its dtype: "
            f"{text.listed(names, 4)}. Contract(strict=True) forbids that."
        )


def omissions(unjudged: dict[str, str], hints: dict[str, str]) -> Iterator[str]:
    """`hints` has the nearest names, for some."""
    names = collections.defaultdict(list)
    for name, why in unjudged.items():
        names[why].append(name)
    for why, found in names.items():
        kinds = [kind_of(group[0]) if group[1:] else group[0] for group in folded(found, kind_of)]
        yield f"Not judged, since {why}: {text.listed(kinds, 40)}."
    yield from (f"{name}: {hint}" for name, hint in hints.items())
