"""OpenVINO, for Intel's GPUs and NPUs."""

import sys

# Importing OpenVINO sends telemetry, unless this package fails to import.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
