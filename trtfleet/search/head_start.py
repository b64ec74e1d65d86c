"""What the cluster does while the driver prepares: start workers, rewrite, and prepare ahead."""

from __future__ import annotations

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trtfleet import cluster, quantize
from trtfleet.actors.node_room import memory_bytes
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.records.activities import activity
from trtfleet.records.campaign import Campaign
from trtfleet.records.cores import cpu_threads, leaving_cores
from trtfleet.records.errors import InputError
from trtfleet.records.interrupts import deferred_interrupt
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.workload import Workload
from trtfleet.search.folder.locks import is_held
from trtfleet.search.loop.cards import choose_anchors
from trtfleet.search.loop.fallbacks import Fallback
from trtfleet.search.loop.rewrites import Rewrites
from trtfleet.search.preparing import prepare_model
from trtfleet.search.space.configurations import device_space, workload_key

if TYPE_CHECKING:
    from trtfleet.cluster import Fleet

_FIRST_REWRITES = 2  # The float baseline, and a lower precision beside it; one more with cores.
_CORES_OF_A_TASK = 4
_BYTES_OF_A_MODEL = 16 << 30  # Its size is not known until it is loaded.


class HeadStart:
    """Joins the cluster and claims its devices early, until `stack` is closed."""

    def __init__(
        self,
        campaign: Campaign,
        folder: Path,
        address: str | None,
        fleet: Fleet,
        access: GpuAccess,
        rewrites: Rewrites,
        stack: ExitStack,
    ) -> None:
        self._campaign, self._folder, self._address = campaign, folder, address
        self._fleet, self._access, self._stack = fleet, access, stack
        self._rewrites = rewrites
        self.holds_folder = self._has_claimed = False
        self._ahead: dict[int, threading.Thread] = {}
        self._most_ahead = 0

    def begin(self) -> None:
        """Start a private Ray and its workers now, where that would otherwise be waited for."""
        is_slow = _loads_slowly(self._campaign)
        if not (is_slow and cluster.would_be_private(self._address) and self._may_claim(0)):
            return
        # Starting Ray is mostly waiting. Neither it nor the import is safe to interrupt.
        with deferred_interrupt(), ThreadPoolExecutor(1) as pool:
            pool.submit(importlib.import_module, "torch")
            self._claim()
        tasks = cpu_threads() // _CORES_OF_A_TASK
        for _ in range(_FIRST_REWRITES + (tasks > _FIRST_REWRITES)):
            cluster.import_ahead(quantize.rewrite)
        self._most_ahead = min(tasks - 1, memory_bytes().free // _BYTES_OF_A_MODEL)

    def find_gpu(self) -> bool:
        """Whether a GPU is at hand for the model that is being prepared."""
        if self.holds_folder:
            return bool(self._fleet.gpus())
        # Of two drivers that began together, the other may be measuring by now.
        if is_held(self._folder):
            return False
        if not self._has_claimed and self._may_claim(1):
            self._claim()
        return self._has_claimed and bool(self._fleet.await_gpus())

    def has_gpu(self) -> bool:
        """As `find_gpu`, but it joins no cluster: with quick models, errors come before that."""
        return self._has_claimed and self.find_gpu()

    def before_model(self, index: int) -> None:
        """Have Ray tasks fill the cache for the next models, and wait for this model's task."""
        for later in range(index + 1, len(self._campaign.models))[: max(self._most_ahead, 0)]:
            if later not in self._ahead:
                task = threading.Thread(target=self._prepare_in_task, args=[later], daemon=True)
                self._ahead[later] = task
                task.start()
        if index in self._ahead:
            self._ahead[index].join()

    def rewrite_ahead(self, draft: Workload) -> None:
        """Begin a model's plainest rewrites while its reference is computed, if there is room."""
        if not (_has_room() and self.has_gpu()):
            return
        subject = {workload_key(draft): draft}
        found = {it.device_info.device.device_type: it.device_info for it in self._fleet.gpus()}
        for device_info in found.values():
            targets = {runtime.name: runtime.target for runtime in device_info.runtimes}
            with suppress(InputError):  # It is raised again once the models are prepared.
                space = device_space(self._campaign, subject, device_info)
                for config in choose_anchors(space, _FIRST_REWRITES + 1):
                    if not config.recipe.keep_float_share:  # That one waits for its layers' times.
                        target = targets[config.runtime]
                        self._rewrites.start(draft, config.recipe, target, None, Fallback())

    def connected(self) -> AbstractContextManager[None]:
        return nullcontext() if self._has_claimed else cluster.connect(self._address)

    def _may_claim(self, loaded_models: int) -> bool:
        # The user's code may start Ray itself, or set paths and variables for the workers.
        has_code_to_run = any(it.names_code() for it in self._campaign.models[loaded_models:])
        # A second driver will be refused, and must not touch a GPU that the first measures on.
        return not (self._campaign.quantization.passes or has_code_to_run or is_held(self._folder))

    def _claim(self) -> None:
        self._stack.enter_context(cluster.connect(self._address))
        self._stack.enter_context(self._fleet.claiming(self._access.is_allowed))
        self._stack.callback(self._rewrites.close)
        self._has_claimed = True

    def _prepare_in_task(self, index: int) -> None:
        campaign, model = self._campaign, self._campaign.models[index]
        # After a failure the driver prepares it, and says what is wrong.
        with suppress(Exception), activity(f"Preparing {model.name}"):
            cluster.on_cpu(
                self._access.call, _prepare_aside, campaign, model, threads=cpu_threads()
            )


def _prepare_aside(campaign: Campaign, model: ModelSpec) -> None:
    with leaving_cores():  # The earlier models may be measured before it ends.
        prepare_model(campaign, model)


def _has_room() -> bool:
    return cpu_threads() >= 2 * _CORES_OF_A_TASK and memory_bytes().free >= _BYTES_OF_A_MODEL


def _loads_slowly(campaign: Campaign) -> bool:
    """Loading PyTorch takes longer than starting workers. With ONNX files, errors come at once."""
    return any(model.kind != "onnx" for model in campaign.models)
