"""The report on a prediction."""

from ramp_study.core.units import format_duration
from ramp_study.report.document import Document, DocumentFormat, Paragraph
from ramp_study.report.formatting import format_quantity
from ramp_study.results.prediction import Prediction

_WIDE_RANGE_FRACTION = 0.1


def build_document(prediction: Prediction, document_format: DocumentFormat) -> Document:
    span = f"over the first {format_duration(prediction.duration_s)}" if prediction.duration_s else "in steady state"
    title = (
        f"{format_duration(prediction.busy_s)} busy, {format_duration(prediction.gap_s)} idle, under "
        f"{prediction.condition}: {prediction.mean_mhz:.0f} MHz {span}, a slowdown of {prediction.slowdown:.2f}×."
    )
    sentences = []
    if prediction.high_mhz - prediction.low_mhz > _WIDE_RANGE_FRACTION * prediction.mean_mhz:
        sentences.append(
            f"It may be anywhere from {prediction.low_mhz:.0f} to {prediction.high_mhz:.0f} MHz: this duty cycle is "
            "near one of the governor's thresholds, or the clock depends on the phase of the governor period."
        )
    if prediction.model_error_pct is not None:
        error = format_quantity(prediction.model_error_pct, "%")
        sentences.append(f"Median error of the governor model on held-out load patterns: {error}.")
    return Document(title, [Paragraph(" ".join(sentences))], prediction.source == "simulated")


def build_json(prediction: Prediction) -> Prediction:
    return prediction
