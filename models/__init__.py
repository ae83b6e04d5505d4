"""The four models. Their `features` modules serve without torch; `training` modules need it."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to Microsoft
