"""The entry point that computes and writes a verdict."""

from collections.abc import Mapping

import numpy as np

from ...trainers.core.outputs import OutputDirectory
from ...trainers.data.frames import Frames
from ...trainers.inference.predictor import Predictor
from ...trainers.model import Model
from .evidence import Evidence, PredictionCounts, collect_evidence
from .features import FeatureExtractor
from .held_out import HeldOutCounts, apply_held_out_counts
from .previews import write_previews
from .record import (
    VERDICT_FILE,
    ClassMetrics,
    ClassVerdict,
    DomainVerdict,
    LabelScores,
    Metrics,
    Verdict,
    combine_directions,
)
from .rule import Decision, decide_without_labels
from .sampling import select_distinct_frames
from .witness import WITNESS_FILE, fit_source_witness, load_witness


def compare_models(
    unadapted: Predictor | None,
    model: Model,
    targets: Mapping[str, Frames],
    output: OutputDirectory,
    *,
    source: Frames | None = None,
    witness_uris: tuple[str | None, ...] = (),
    label_scores: LabelScores | None = None,
    held_out: HeldOutCounts | None = None,
    max_frames: int = 32,
) -> Verdict:
    """Compare `model` with `unadapted` on at most `max_frames` frames of each of `targets`.

    The witness is fitted to `source`, or loaded from the run of a model in `witness_uris`.
    For a target, `label_scores` overrule `held_out`, which overrules the witness.
    Writes `verdict.json`, the witness and the previews to `output`.
    """
    adapted, extractor = model.predictor, FeatureExtractor(model.network)
    witness = fit_source_witness(extractor, source, unadapted or adapted) if source else None
    for uri in filter(None, witness_uris):
        witness = witness or load_witness(extractor, uri, model.class_set)
    if witness:
        output.write_file(WITNESS_FILE, witness.to_bytes(model.class_set))
    domains = []
    for domain_index, (name, frames) in enumerate(targets.items()):
        indices = select_distinct_frames(frames, max_frames)
        evidence = collect_evidence(
            unadapted or adapted, adapted, frames, indices, extractor, witness
        )
        domain = _build_domain_verdict(name, frames, evidence, has_baseline=bool(unadapted))
        domain.sheets = write_previews(output, domain_index, frames, evidence, unadapted, adapted)
        domains.append(domain)
    collapsed = any(domain.collapsed for domain in domains)
    direction = combine_directions(domain.direction for domain in domains)
    verdict = Verdict(direction="worse" if collapsed else direction, weathers=domains)
    for domain in domains:
        if held_out and domain.name in held_out.keys() - (label_scores or {}).keys():
            apply_held_out_counts(domain, held_out[domain.name])
            verdict.direction = combine_directions(other.direction for other in domains)
    verdict.apply_labels(label_scores or {})
    output.write_file(VERDICT_FILE, verdict.model_dump_json() + "\n")
    return verdict


def _build_domain_verdict(
    name: str, frames: Frames, evidence: Evidence, has_baseline: bool
) -> DomainVerdict:
    class_names = frames.classes.names
    decision = decide_without_labels(evidence, class_names)
    if not (has_baseline or decision.collapsed):
        reason = "there is no unadapted model to compare with; name it with --before"
        decision = Decision("unclear", reason, decision.class_directions)
    before, after = evidence.before, evidence.after
    class_rows = zip(
        class_names,
        decision.class_directions,
        _compute_class_metrics(before) if has_baseline else [None] * len(class_names),
        _compute_class_metrics(after),
        strict=True,
    )
    training_data = "source labels" if evidence.source_witness_logits else "the models' predictions"
    drift = 50 * np.abs(after.class_fractions - before.class_fractions).sum()
    return DomainVerdict(
        name=name,
        direction=decision.direction,
        reason=decision.reason,
        witness=f"a classifier on {evidence.feature_type} features, fitted to {training_data}",
        collapsed=decision.collapsed,
        frames_judged=len(evidence.indices),
        frames=len(frames),
        before=_compute_metrics(before) if has_baseline else None,
        after=_compute_metrics(after),
        drift=drift if has_baseline else None,
        classes=[
            ClassVerdict(name=class_name, direction=direction, before=old, after=new)
            for class_name, direction, old, new in class_rows
        ],
    )


def _compute_metrics(counts: PredictionCounts) -> Metrics:
    return Metrics(
        score=counts.consistency.mean(),
        confidence=_to_optional(counts.compute_confidence()),
        agreement=float(counts.average_classes(counts.compute_agreement())),
    )


def _compute_class_metrics(counts: PredictionCounts) -> list[ClassMetrics]:
    columns = counts.consistency, counts.compute_confidence(0), counts.compute_agreement()
    return [
        ClassMetrics(score=score, confidence=_to_optional(confidence), agreement=iou, share=share)
        for score, confidence, iou, share in zip(
            *columns, 100 * counts.class_fractions, strict=True
        )
    ]


def _to_optional(value: np.ndarray) -> float | None:
    return float(value) if np.isfinite(value) else None
