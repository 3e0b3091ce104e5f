"""Runs the workloads against two replicas while Postgres crashes, and watches what the replicas use."""

import argparse
import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from statistics import fmean

import access_workloads as access
import workloads
from replica import PATIENCE_SECONDS, Authority, Client, Failure, Replica
from text_workloads import TextModels

MOST_GROWTH = 0.10
WARM_UP_SECONDS = 120.0
SAMPLE_SECONDS = 0.25
UPTIME_SECONDS, OUTAGE_SECONDS, RECONNECTION_SECONDS, RECOVERY_SECONDS = 25, 4, 30, 6
POSTGRES = Path(__file__).parents[2] / "tests/postgres"

# Seconds since the start, and each figure by its name.
Sample = tuple[float, dict[str, float]]
Step = partial[None]


def restart_postgres(shared: workloads.Shared, admins: list[Client], cluster: str, stop: threading.Event) -> None:
    if stop.wait(UPTIME_SECONDS):
        return
    shared.outage_ends = float("inf")
    subprocess.run([POSTGRES, "crash", cluster], check=True)
    time.sleep(OUTAGE_SECONDS)
    subprocess.run([POSTGRES, "start", cluster], check=True)
    give_up = time.monotonic() + RECONNECTION_SECONDS
    for admin in admins:
        while b"\nmillrace_store_up 1" not in admin.call("GET", "/metrics").body:
            if time.monotonic() > give_up:
                raise Failure(f"{admin.replica.name} did not find Postgres within {RECONNECTION_SECONDS} s")
            time.sleep(SAMPLE_SECONDS)
    shared.outage_ends = time.monotonic() + RECOVERY_SECONDS
    shared.tally("Postgres restarts")


def prepare(shared: workloads.Shared, replicas: list[Replica], admin_key: str, minilm: str) -> list[Step]:
    """Deploys the models, and gives each client's step. No two share a connection."""

    def clients(key: str) -> list[Client]:
        return [Client(replica, key) for replica in replicas]

    def new_key(name: str, **limits: int) -> str:
        return str(admins[0].post("/v1/keys", name=name, role="infer", limits=limits).expect(201)["key"])

    admins = clients(admin_key)
    user_key, single_key = new_key("soak"), new_key("single", concurrent_requests=1)
    workloads.deploy(shared, admins, Path(minilm).read_bytes())
    text = TextModels(shared, admins)
    steps = [
        *(partial(workload, shared, clients(user_key)) for workload in workloads.USERS),
        *(partial(workload, shared, clients(admin_key)) for workload in workloads.ADMINS),
        *(partial(workload, clients(user_key)) for workload in (text.embeddings, text.streams, text.streams)),
        partial(text.rollouts, clients(admin_key)),
        partial(access.dropped_streams, shared, clients(single_key)),
        partial(access.passing_keys, shared, clients(admin_key)),
        *(partial(access.dropped_handshakes, shared, replica) for replica in replicas if replica.tls),
        *(partial(access.renewals, shared, replica) for replica in replicas if replica.tls),
    ]
    for limit in access.RATES:
        meter = access.Meter(limit)
        steps.append(partial(meter.overuse, text, clients(new_key(limit, **{limit: access.RATES[limit]}))))
    for admin in admins:
        admin.connection.close()
    return steps


def soak(replicas: list[Replica], admin_key: str, arguments: argparse.Namespace) -> list[Sample]:
    def repeat(step: Step) -> None:
        while not stop.wait(random.uniform(0, 2 * arguments.pause)):
            began[step] = time.monotonic()
            step()
            del began[step]

    def watch(seconds: float) -> bool:
        """Whether any client is still at work."""
        done, working = wait(running, seconds, FIRST_EXCEPTION)
        for finished in done:
            finished.result()
        for step, since in began.copy().items():
            if time.monotonic() - since > PATIENCE_SECONDS:
                raise Failure(f"{step.func.__name__} has hung for {PATIENCE_SECONDS} s")
        return bool(working)

    shared, stop = workloads.Shared(workloads.reference_sentences(arguments.minilm)), threading.Event()
    steps = prepare(shared, replicas, admin_key, arguments.minilm)
    admins = [Client(replica, admin_key) for replica in replicas]
    steps.append(partial(restart_postgres, shared, admins, arguments.cluster, stop))

    samples, began = list[Sample](), dict[Step, float]()
    with ThreadPoolExecutor(len(steps)) as pool:
        started, running = time.monotonic(), [pool.submit(repeat, step) for step in steps]
        try:
            while (elapsed := time.monotonic() - started) < 60 * arguments.minutes:
                usage = {f"{each.name} {name}": figure for each in replicas for name, figure in each.usage().items()}
                if samples and elapsed // 60 > samples[-1][0] // 60:
                    print(f"minute {elapsed // 60:.0f}:", *(f"{k} {v:.0f};" for k, v in usage.items()), flush=True)
                samples.append((elapsed, usage))
                watch(SAMPLE_SECONDS)
            stop.set()
            while watch(SAMPLE_SECONDS):
                pass
        except BaseException:
            # The pool waits for its clients, and only this frees those that hang.
            stop.set()
            for replica in replicas:
                replica.process.kill()
            raise
    print(f"\n{arguments.minutes:g} minutes on {len(os.sched_getaffinity(0))} cores, with no wrong answer, hang or 500")
    for what, count in sorted(shared.counts.items()):
        print(f"{count:>10,} {what}")
    return samples


def check_growth(samples: list[Sample]) -> None:
    """Compares the second half of the warm-up with as long a time at the end.

    Means smooth over work in flight and the pools of threads and connections. One thread is over 10% of the least.
    """
    end = samples[-1][0]
    warm = min(max(WARM_UP_SECONDS, end / 10), end / 2)
    spans = [(warm / 2, warm), (end - warm / 2, end)]
    print(f"\n{'':<32}", *(f"{f'{start:.0f}-{stop:.0f} s':>12}" for start, stop in spans), f"{'growth':>10}")
    grown = []
    for name in samples[0][1]:
        spanned = [[usage[name] for at, usage in samples if start <= at <= stop] for start, stop in spans]
        early, late = map(fmean, spanned)
        print(f"{name:<32} {early:>12.1f} {late:>12.1f} {late / early - 1:>+10.1%}")
        if late / early - 1 >= MOST_GROWTH:
            grown.append(name)
    if grown:
        raise Failure(f"grew by {MOST_GROWTH:.0%} or more: {', '.join(grown)}")


def main() -> None:
    parser = argparse.ArgumentParser("bench/soak/run", description=__doc__)
    for flag in ("--binary", "--minilm", "--database-url", "--cluster"):
        parser.add_argument(flag, required=True, help=argparse.SUPPRESS)
    parser.add_argument("minutes", type=float, nargs="?", default=10)
    parser.add_argument("--pause", type=float, default=0, metavar="SECONDS", help="each client's mean rest (0)")
    arguments = parser.parse_args()
    if not arguments.minutes >= 0.1:
        parser.error("the soak needs at least 0.1 minutes")
    if not 0 <= arguments.pause <= 5:
        parser.error("--pause must be from 0 to 5 seconds")

    folder, admin_key, replicas = Path(tempfile.mkdtemp(prefix="millrace-soak-")), secrets.token_hex(), []
    try:
        for name, tls in ("plain", None), ("TLS", Authority(folder / "authority")):
            replicas.append(Replica(arguments.binary, folder / name, arguments.database_url, admin_key, tls))
        samples = soak(replicas, admin_key, arguments)
        for replica in replicas:
            replica.stop()
        check_growth(samples)
    except Failure as failure:
        sys.exit(f"FAILED: {failure}\nThe servers' logs are in {folder}")
    finally:
        for replica in replicas:
            replica.process.kill()
    shutil.rmtree(folder)
    print("PASSED")


if __name__ == "__main__":
    main()
