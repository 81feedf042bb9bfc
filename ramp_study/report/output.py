"""Renders any kind of report in any format, and writes it to a file."""

import json
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Literal

import msgspec

from ramp_study.report.document import DocumentFormat, render_document
from ramp_study.storage.outputs import OutputFile, OutputKind, select_format, sign_document

# Each is a module of this package with `build_document(data, document_format)` and `build_json(data)`.
ReportKind = Literal["run", "log", "comparison", "fleet", "prediction", "explanation"]
ReportFormat = DocumentFormat | Literal["json"]

_FORMATS: dict[str, ReportFormat] = {".html": "html", ".htm": "html", ".md": "markdown", ".json": "json"}


def to_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=float), indent=2, allow_nan=False)


def render_report(kind: ReportKind, data: object, report_format: ReportFormat = "text") -> str:
    """Return the report on `data`: a GpuResult for a run, a list of them for a log, and else the kind's own type."""
    module = import_module(f"{__package__}.{kind}")
    if report_format == "json":
        return to_json(module.build_json(data))
    return render_document(module.build_document(data, report_format), report_format)


class ReportFile:
    """A report's file, in the format of its suffix. Construction raises if it cannot or must not be written."""

    def __init__(self, kind: ReportKind, path: Path, inputs: Iterable[Path] = (), force: bool | None = None) -> None:
        self._kind, self._format = kind, select_format(path, _FORMATS)
        self._output_kind: OutputKind = "comparison" if kind == "comparison" else "report"
        self._file = OutputFile(path, self._output_kind, inputs, force)

    def write(self, data: object) -> None:
        content = render_report(self._kind, data, self._format).encode(errors="replace")
        self._file.write(content + b"\n" if self._format == "json" else sign_document(content, self._output_kind))
