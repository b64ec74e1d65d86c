"""What the ONNX Runtime adapter does beyond the contract."""

import pytest

from testbed.campaigns import write_model
from trtfleet.engines import BuildRequest
from trtfleet.engines.onnxruntime_backend import OnnxRuntimeBackend
from trtfleet.records.batching import Profile
from trtfleet.records.runtimes import RuntimeSpec


def stops_spinning(engine):
    options = engine._session.get_session_options()
    return options.get_session_config_entry("session.force_spinning_stop")


def test_only_a_servers_sessions_stop_spinning_after_a_run(tmp_path):
    backend = OnnxRuntimeBackend(RuntimeSpec("cpu", "onnxruntime"), None, None)
    request = BuildRequest(str(write_model(tmp_path)), {}, "fp32")
    served = backend.instance(request, [Profile(1), Profile(4)])
    assert list(map(stops_spinning, served)) == ["1", "1"]
    with pytest.raises(RuntimeError, match="does not have configuration"):
        stops_spinning(backend.build(request))
