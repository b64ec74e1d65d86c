"""Ray: connect, keep one actor on each device, move artifacts, and submit campaigns as jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtfleet.records.lazy import lazy_attributes

__all__ = [
    "Fleet",
    "Job",
    "JobStatus",
    "Sighting",
    "Slot",
    "SlotLost",
    "connect",
    "import_ahead",
    "list_devices",
    "on_cpu",
    "submit",
    "survey",
    "would_be_private",
]

if TYPE_CHECKING:
    from trtfleet.cluster.connection import connect, would_be_private
    from trtfleet.cluster.cpu_tasks import import_ahead, on_cpu
    from trtfleet.cluster.fleet import Fleet
    from trtfleet.cluster.inventory import list_devices, survey
    from trtfleet.cluster.jobs.job import Job, JobStatus, submit
    from trtfleet.cluster.nodes import Sighting
    from trtfleet.cluster.slot import Slot, SlotLost

# Resolved on first use: importing Ray takes a second, and submitting a job does without it.
_HOMES = {
    "Fleet": "fleet",
    "Job": "jobs.job",
    "JobStatus": "jobs.job",
    "Sighting": "nodes",
    "Slot": "slot",
    "SlotLost": "slot",
    "connect": "connection",
    "import_ahead": "cpu_tasks",
    "list_devices": "inventory",
    "on_cpu": "cpu_tasks",
    "submit": "jobs.job",
    "survey": "inventory",
    "would_be_private": "connection",
}
__getattr__ = lazy_attributes(__name__, _HOMES)
