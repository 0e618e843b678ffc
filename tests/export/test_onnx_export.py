"""Tracing to ONNX."""

import logging

import pytest
import torch
from torch import nn

from dgdeploy import DgdeployError
from dgdeploy.export.onnx_export import export_to_onnx
from dgdeploy.runtime.pixels import PreprocessConfig


def test_to_onnx_restores_exporter_log_level_after_failure(monkeypatch, caplog):
    exporter_logger = logging.getLogger("torch.onnx")
    recorded_log_levels = []

    def fail_export(*_arguments, **_options):
        recorded_log_levels.append(exporter_logger.level)
        raise torch.onnx.OnnxExporterError("unsupported operator")

    monkeypatch.setattr(torch.onnx, "export", fail_export)
    with caplog.at_level(logging.INFO, "torch.onnx"):
        with pytest.raises(DgdeployError, match="unsupported operator"):
            export_to_onnx(nn.Identity(), PreprocessConfig(height=8, width=8))
        assert exporter_logger.level == logging.INFO
    assert recorded_log_levels == [logging.ERROR]
