"""Asks vLLM's own selectors, while the model loads, which other backends they would accept.

Only they know all that rules one out: the GPU, the installed packages, the model's shapes and
formats, and the other flags. The answers go into every incident, for `show` to offer.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.profile import PROFILE

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

_ORACLES = "vllm.model_executor.layers.fused_moe.oracle"
_FORMATS = ("unquantized", "fp8", "nvfp4", "int_wna16", "mxfp4")
# Asking about a backend imports it, so only the most widely usable ones are tried.
_MOE = ("triton", "marlin", "flashinfer_cutlass")
_PREFILL = ("FLASH_ATTN", "TRTLLM_RAGGED", "FLASHINFER")


class _Option:
    """One of vLLM's options. It applies to every layer, so each of them must accept a value."""

    def __init__(self) -> None:
        self._accepted: list[Collection[str]] = []
        self._others: dict[str, list[str]] = {}

    def add(self, used: str, accepted: Collection[str], others: list[str]) -> None:
        """Note a layer's backend, the values that it accepts, and those that change its backend."""
        self._accepted.append(accepted)
        self._others[used] = [each for each in self._others.get(used, others) if each in others]

    def others(self) -> dict[str, list[str]]:
        return {
            used: [name for name in names if all(name in each for each in self._accepted)]
            for used, names in self._others.items()
        }


_asking: dict[str, _Option] = {}  # empty unless a model is loading


def start(config: VllmConfig) -> None:
    """Call this before the model is built."""
    import vllm

    # Earlier selectors log each answer as "Using ...", which would mislead the operator.
    if vllm.__version_tuple__[:2] < PROFILE.release:
        return
    _asking.update(attention=_Option(), mla_prefill=_Option(), moe=_Option())
    with _unanswered():
        _follow_attention()
    with _unanswered():
        if config.model_config.is_moe:
            _follow_experts()


def finish(config: VllmConfig) -> dict[str, dict[str, list[str]]]:
    """Give, for each option and each backend in use, the values that would replace that backend."""
    with _unanswered():
        if _asking and config.model_config.use_mla:
            with _without_a_trace():
                _ask_prefill(config)
    found = {name: others for name, option in _asking.items() if (others := option.others())}
    _asking.clear()
    return found


def _unanswered() -> contextlib.suppress:
    """A selector refuses by raising, and a later one may be gone. Then no backend is offered."""
    return contextlib.suppress(Exception)


@contextlib.contextmanager
def _without_a_trace() -> Iterator[None]:
    """Keep a question out of the log and off the network, since a selector takes it for a choice.

    It would warn of a fallback that never happens, and look for NVIDIA's server of kernels.
    """
    from vllm.utils import flashinfer

    can_download = flashinfer.has_nvidia_artifactory

    def if_known() -> bool:
        if not (can_download.cache_info().currsize or flashinfer.has_flashinfer_cubin()):
            raise OSError  # vLLM would remember False
        return can_download()

    level = logging.root.manager.disable
    with (
        # A line that vLLM prints only once must not be used up either.
        mock.patch("vllm.logger._should_log_with_scope", return_value=False),
        mock.patch.object(flashinfer, "has_nvidia_artifactory", if_known),
    ):
        logging.disable()
        try:
            yield
        finally:
            logging.disable(level)


@functools.cache
def _follow_attention() -> None:
    from vllm.platforms import current_platform

    observe(current_platform, "get_attn_backend_cls", after=_ask_attention)


def _ask_attention(
    path: str,
    selected_backend: object,
    attn_selector_config: AttentionSelectorConfig,
    num_heads: int | None = None,
) -> None:
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname

    if not _asking:
        return
    with _unanswered(), _without_a_trace():
        used, names = resolve_obj_by_qualname(path).get_name(), []
        with _unanswered():
            capability = current_platform.get_device_capability()
            valid, _ = current_platform.get_valid_backends(
                capability, attn_selector_config, num_heads
            )
            names = [each.backend.name for each in valid]
        _asking["attention"].add(used, names, [name for name in names if name != used])


def _ask_prefill(config: VllmConfig) -> None:
    layers = config.compilation_config.static_forward_context.values()
    backends = (getattr(layer, "prefill_backend", None) for layer in layers)  # only MLA has one
    if backend := next(filter(None, backends), None):
        others = list(itertools.islice(_valid_prefills(config, backend.get_name()), 1))
        _asking["mla_prefill"].add(backend.get_name(), others, others)


def _valid_prefills(config: VllmConfig, used: str) -> Iterator[str]:
    """Validate as the selector does. Calling it would log each backend as the one in use."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.prefill.base import MLADimensions
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
    from vllm.v1.attention.backends.mla.prefill.selector import MLAPrefillSelectorConfig

    text, capability = config.model_config.hf_text_config, current_platform.get_device_capability()
    sizes = MLADimensions(
        qk_nope_head_dim=text.qk_nope_head_dim,
        qk_rope_head_dim=text.qk_rope_head_dim,
        v_head_dim=text.v_head_dim,
    )
    layer = MLAPrefillSelectorConfig(config.model_config.dtype, sizes)  # type: ignore[arg-type]
    for name in _PREFILL:
        with _unanswered():
            if name != used:
                backend = MLAPrefillBackendEnum[name].get_class()
                is_for_gpu = backend.supports_compute_capability(capability)  # imports nothing
                if is_for_gpu and not backend.validate_configuration(capability, layer):
                    yield name


@functools.cache
def _follow_experts() -> None:
    """Wrap each format's `select_*_moe_backend`, also where it is already imported by name."""
    oracles = [importlib.import_module(f"{_ORACLES}.{each}") for each in _FORMATS]
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("vllm.")]
    for oracle in oracles:
        for name, select in inspect.getmembers(oracle, inspect.isfunction):
            if name.startswith("select_") and select.__module__ == oracle.__name__:
                for module in modules:
                    if vars(module).get(name) is select:
                        observe(module, name, after=functools.partial(_ask_experts, select))


def _ask_experts(select: Callable[..., Any], chosen: Any, *args: Any, **kwargs: Any) -> None:
    if not _asking:
        return
    with _unanswered(), _without_a_trace():
        call = inspect.signature(select).bind(*args, **kwargs)
        key, config = next(iter(call.arguments.items()))
        answers = {}
        for name in _MOE:
            call.arguments[key] = changed = copy.copy(config)
            changed.moe_backend = name
            with _unanswered():
                answers[name] = select(*call.args, **call.kwargs)[0].name
        used = chosen[0].name
        _asking["moe"].add(used, answers, [name for name in answers if answers[name] != used])
