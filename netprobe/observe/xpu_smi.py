"""Run Kunlunxin's `xpu-smi`. It may be absent, may hang, or may be Intel's program of the same name."""

import asyncio
import shutil
from dataclasses import dataclass, field

from netprobe.support.waiting import cancel, run_program

TIMEOUT_S = 10.0
TOPOLOGY_TIMEOUT_S = 30.0
"""`topo -m` takes more than 5 s on some healthy hosts."""

CARD_LIST, DETAILS, TOPOLOGY, LINKS = "-m", "-q", "topo -m", "xpulink -s"


@dataclass(frozen=True)
class SmiOutput:
    """What xpu-smi printed. The keys are its arguments, such as `topo -m`."""

    texts: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why a query gave no text."""
    installed: bool = False

    @classmethod
    def not_run(cls, reason: str) -> "SmiOutput":
        return cls(failures={CARD_LIST: reason})


async def run_xpu_smi(earlier: SmiOutput | None = None) -> SmiOutput:
    """Run all queries in parallel. The topology is slow to query and does not change, so `earlier`'s is reused."""
    program = shutil.which("xpu-smi") or shutil.which("xpu_smi")
    if not program:
        return SmiOutput.not_run("xpu-smi is not installed")
    texts = {TOPOLOGY: earlier.texts[TOPOLOGY]} if earlier and TOPOLOGY in earlier.texts else {}
    limits_s = {CARD_LIST: TIMEOUT_S, DETAILS: TIMEOUT_S, LINKS: TIMEOUT_S, TOPOLOGY: TOPOLOGY_TIMEOUT_S}
    calls = {
        query: asyncio.ensure_future(run_program([program, *query.split()], limit_s))
        for query, limit_s in limits_s.items()
        if query not in texts
    }
    failures: dict[str, str] = {}
    try:
        for query, call in calls.items():
            exit_code, text = await call
            (failures if exit_code is None else texts)[query] = text
            if CARD_LIST in failures:  # the other answers mean nothing without the list
                break
    finally:
        await cancel(*calls.values())
    if CARD_LIST in texts and "P800" not in texts[CARD_LIST] and await _is_intels(program):
        return SmiOutput.not_run("the installed xpu-smi is Intel's, and knows no Kunlunxin card")
    return SmiOutput(texts, failures, installed=True)


async def _is_intels(program: str) -> bool:
    return "Intel" in (await run_program([program, "-h"], TIMEOUT_S))[1]
