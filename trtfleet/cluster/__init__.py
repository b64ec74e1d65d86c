"""Ray: connect, keep one actor on each device, move artifacts, and submit campaigns as jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtfleet.records.lazy import lazy_attributes

__all__ = [
    "DeviceStatus",
    "Fleet",
    "Job",
    "JobStatus",
    "Sighting",
    "Slot",
    "SlotLost",
    "connect",
    "examine_cluster",
    "import_ahead",
    "list_devices",
    "on_cpu",
    "submit",
    "survey",
    "would_be_private",
]

if TYPE_CHECKING:
    from trtfleet.cluster.connection.connect import connect, would_be_private
    from trtfleet.cluster.cpu_tasks import has_free_turn as has_free_turn
    from trtfleet.cluster.cpu_tasks import import_ahead, on_cpu
    from trtfleet.cluster.devices.examination import examine_cluster
    from trtfleet.cluster.devices.fleet import Fleet
    from trtfleet.cluster.devices.inventory import list_devices, survey
    from trtfleet.cluster.devices.nodes import DeviceStatus, Sighting
    from trtfleet.cluster.devices.slot import Slot, SlotLost
    from trtfleet.cluster.jobs.job import Job, JobStatus, submit
    from trtfleet.cluster.rewrite_host import measurements_used as measurements_used
    from trtfleet.cluster.spare_nodes import SpareNodes as SpareNodes

# Resolved on first use: importing Ray takes a second, and submitting a job does without it.
_HOMES = {
    "DeviceStatus": "devices.nodes",
    "Fleet": "devices.fleet",
    "Job": "jobs.job",
    "JobStatus": "jobs.job",
    "Sighting": "devices.nodes",
    "Slot": "devices.slot",
    "SlotLost": "devices.slot",
    "SpareNodes": "spare_nodes",
    "connect": "connection.connect",
    "examine_cluster": "devices.examination",
    "has_free_turn": "cpu_tasks",
    "import_ahead": "cpu_tasks",
    "list_devices": "devices.inventory",
    "measurements_used": "rewrite_host",
    "on_cpu": "cpu_tasks",
    "submit": "jobs.job",
    "survey": "devices.inventory",
    "would_be_private": "connection.connect",
}
__getattr__ = lazy_attributes(__name__, _HOMES)
