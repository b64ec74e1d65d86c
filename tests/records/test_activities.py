import logging
from concurrent.futures import ThreadPoolExecutor

from testbed.servers import wait_until
from trtfleet.records import activities


def calibrate():
    logging.getLogger("trtfleet.quantize").info("Calibrating net on 512 samples")
    activities.count_samples(128, 512)


def test_the_stage_of_work_in_a_task_reaches_the_log(monkeypatch, caplog):
    monkeypatch.setattr(activities, "_LOG_INTERVAL_S", 0.01)
    monkeypatch.setattr(activities, "_NOTE_INTERVAL_S", -1)
    caplog.set_level(logging.INFO, "trtfleet")
    with activities.activity("Rewriting net in int8"), ThreadPoolExecutor(1) as task:
        task.submit(activities.carried(calibrate)).result()
        said = " s: Calibrating net on 512 samples, sample 128 of 512."
        wait_until(lambda: said in caplog.text, "a line of progress", timeout_s=10)
    assert "Rewriting net in int8, " in caplog.text and not activities.UNDER_WAY
