"""CPU while idle, while following a real Nomad through a burst, and the time from a job to the screen."""

import time
from collections import Counter

import psutil

from tests.benchmarks.measuring import percentile, report, scratch_product
from tests.support.browser import chromium, signed_in
from tests.support.nomad import Lab, job, task
from tests.support.programs import eventually

DISPATCHES = 2000
IDLE_FOR = 30


def cpu(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def idle(product, pid):
    time.sleep(5)
    before = cpu(pid)
    time.sleep(IDLE_FOR)
    report("idle, following Nomad: CPU", 100 * (cpu(pid) - before) / IDLE_FOR, 3, "% of a core")
    report("idle, following Nomad: memory", psutil.Process(pid).memory_info().rss / 2**20, 200, " MB")


def to_the_screen(product, nomad):
    delays = []
    with chromium() as browser:
        page = signed_in(browser, product)
        for number in range(20):
            time.sleep(0.3)
            began = time.perf_counter()
            nomad.run(job(f"huge-{number}", task(memory=9000)))
            page.wait_for_function("n => document.querySelectorAll('[data-reason=too_large]').length > n", arg=number)
            delays.append(time.perf_counter() - began)
    for number in range(20):
        nomad.stop(f"huge-{number}")
    report(
        "job submitted to reason on screen, slowest of 20",
        max(delays),
        1,
        " s",
        f"median {percentile(delays, 0.5):.2f} s",
    )


def agrees(product, nomad):
    live = Counter(row["JobID"] for row in nomad.get("allocations") if row["ClientStatus"] in ("pending", "running"))
    queued = {row["ID"]: row["JobSummary"]["Summary"]["g"]["Queued"] for row in nomad.get("jobs") if not row["Stop"]}
    waits = {wait["job"]: wait["count"] for wait in product.rows("waits", open="true", reason="capacity")}
    assert waits == {name: count for name, count in queued.items() if count}
    assert Counter(row["job"] for row in product.rows("allocations", open="true")) == live
    assert len(product.rows("allocations")) == len(nomad.get("allocations"))
    return waits


def burst(product, nomad, pid):
    """Some dispatches run briefly and make room for others. The rest queue behind those that stay."""
    script = "sleep $NOMAD_META_seconds"
    nomad.run(job("encode", task(script=script, memory=200), ParameterizedJob={"MetaRequired": ["seconds"]}))
    pids = pid, nomad.agents["server"].pid
    before = list(map(cpu, pids))
    for number in range(DISPATCHES):
        nomad.put("job/encode/dispatch", {"Meta": {"seconds": "900" if number > 60 else "0"}})

    def settled():
        indexes = nomad.http.get("evaluations?per_page=1").headers["X-Nomad-Index"]
        time.sleep(3)
        return indexes == nomad.http.get("evaluations?per_page=1").headers["X-Nomad-Index"]

    eventually(settled, 600)
    ours, theirs = (cpu(each) - start for each, start in zip(pids, before, strict=True))
    waits = eventually(lambda: agrees(product, nomad), 60, every=2)
    detail = f"{ours:.1f} s against {theirs:.1f} s; {len(waits):,} waiting, as in Nomad's lists"
    report(f"CPU through {DISPATCHES:,} dispatches / the Nomad server's", ours / theirs, 1, detail=detail)


def main():
    with scratch_product() as product:
        nomad = Lab(product.folder / "nomad", ["", ""])
        try:
            pid = product.start(NOMAD_ADDR=nomad.url).pid
            eventually(lambda: product.state("nomad") == "live")
            idle(product, pid)
            to_the_screen(product, nomad)
            burst(product, nomad, pid)
        finally:
            nomad.close()


if __name__ == "__main__":
    main()
