"""The rewriting of barriers for `racecheck`."""

import pytest

from plain_arrivals import rewritten

GATHERED = "cp.async.mbarrier.arrive.shared.b64 \t[%r5+213216];"


def test_counts_grow_to_128_and_every_thread_arrives():
    init, arrive, expect, gathered = rewritten(
        "@%p1 mbarrier.init.shared::cta.b64 [%r2], 5;\n"
        "@%p33 mbarrier.arrive.shared::cta.b64 _, [%r3];\n"
        f"@%p4 mbarrier.arrive.expect_tx.shared.b64 _, [%r4], 32768;\n{GATHERED}"
    ).splitlines()
    assert init.endswith("[%r2], 640;") and gathered == GATHERED
    assert "go, %p33, -1;" in arrive and arrive.endswith("@go mbarrier.arrive.shared::cta.b64 _, [%r3], n; }")
    assert expect.startswith("@%p4 mbarrier.expect_tx.shared::cta.b64 [%r4], 32768;") and expect.endswith("[%r4], n; }")


def test_an_arrival_that_would_keep_its_count_is_refused():
    with pytest.raises(ValueError, match="cannot be rewritten"):
        rewritten("@%p33 mbarrier.arrive.shared::cta.b64 _, [%r3], 2;")
