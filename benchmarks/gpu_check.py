"""Runs the jobs of this folder on a GPU, and writes results.json, results.txt and records.jsonl.

gpu_pack.py copies this script into its folder, as check.py. It needs only NumPy. Each job runs in a
process of its own, the most important first, until the time is up. The files are written anew after
every job. The exit status is 1 unless every comparison of bits ran and agreed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from time import monotonic

FOLDER = Path(__file__).resolve().parent
MOST_SECONDS = 460  # leaves a margin within 8 minutes
# A job that hangs loses this much. TensorRT needs a while to build its engine.
JOB_SECONDS, PEER_SECONDS = 40, 100


def run_job(job, seconds, timing):
    """The job's result. Its status is ok, wrong, absent, failed or out of time."""
    if seconds <= 0:
        return {"status": "out of time"}
    command = [sys.executable, str(FOLDER / "gpu_worker.py"), json.dumps(job), str(timing)]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"status": "out of time", "note": f"stopped after {seconds:.0f} s"}
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        note = f"exit status {done.returncode}: {last}"
        return {"status": "failed", "note": note, "stderr": done.stderr[-4000:]}
    return json.loads(done.stdout.splitlines()[-1])


def describe_gpu():
    query = "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"
    try:
        done = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
    return done.stdout.strip()


def table(title, heading, rows):
    rows = [heading, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([title, *lines]) + "\n\n" if rows[1:] else ""


def timing_rows(jobs):
    for own in (job for job in jobs if job["kind"] == "bits" and "seconds" in job):
        peers = [j for j in jobs if j.get("model") == own["name"] and j["status"] == "ok"]
        row = [own["name"], f"{1e3 * own['seconds']:.3f}", "", "", ""]
        if best := min(peers, key=lambda job: job["seconds"], default=None):
            speedup = best["seconds"] / own["seconds"]
            row[2:] = best["peer"], f"{1e3 * best['seconds']:.3f}", f"{speedup:.2f}"
        yield row


def candidate_rows(jobs):
    for job in (job for job in jobs if "records" in job):
        timed = [record for record in job["records"] if "seconds" in record]
        if best := min(timed, key=lambda record: record["seconds"], default=None):
            knobs = " ".join(f"{name}={value}" for name, value in best["knobs"].items())
            times = (f"{1e6 * best[key]:.1f}" for key in ("default_seconds", "seconds"))
            yield job["name"], job["count"], *times, f"{best['template']} {knobs}"


def write_results(results, folder):
    jobs = results["jobs"]
    checks = (
        (job["name"], job["status"], job.get("note", ""))
        for job in jobs
        if job["kind"] in ("bits", "on_device") or job["status"] != "ok"
    )
    text = (
        f"{results['target']} on {results['gpu']}, in {results['seconds']:.0f} s\n\n"
        + table("Bits, and jobs that did not succeed", ["Job", "Status", ""], checks)
        + table(
            "Milliseconds for a call, from host memory to host memory",
            ["Model", "qcompile", "Fastest peer", "Peer", "Speedup"],
            timing_rows(jobs),
        )
        + table(
            "Microseconds for a layer, including its launches",
            ["Layer", "Count", "Default", "Best other", "Its knobs"],
            candidate_rows(jobs),
        )
        + "".join(f"Left out of the folder for its size: {name}\n" for name in results["left_out"])
    )
    records = (json.dumps(record) + "\n" for job in jobs for record in job.get("records", ()))
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.txt").write_text(text, encoding="utf-8")
    (folder / "records.jsonl").write_text("".join(records))
    return text


def main():
    start = monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "-o", "--output", type=Path, default=FOLDER, help="a folder for the results"
    )
    parser.add_argument("--seconds", type=float, default=MOST_SECONDS, help="for the whole run")
    parser.add_argument("--timing", type=float, default=1, help="seconds for timing each model")
    parser.add_argument("--only", default="", help="the jobs whose names contain this")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    results = json.loads((FOLDER / "jobs.json").read_text()) | {"gpu": describe_gpu()}
    jobs = [job | {"status": "not run"} for job in results["jobs"] if arguments.only in job["name"]]
    if not jobs:
        parser.error(f"no job's name contains {arguments.only!r}")
    for job in jobs:
        most = PEER_SECONDS if job["kind"] == "peer" else JOB_SECONDS
        job |= run_job(job, min(most, start + arguments.seconds - monotonic()), arguments.timing)
        print(f"{job['name']}: {job['status']}", file=sys.stderr, flush=True)
        results |= {"jobs": jobs, "seconds": monotonic() - start}
        text = write_results(results, arguments.output)
    print(text, end="")
    unchecked = any(job["kind"] == "bits" and job["status"] != "ok" for job in jobs)
    broken = any(job["kind"] != "peer" and job["status"] in ("wrong", "failed") for job in jobs)
    return int(unchecked or broken)


if __name__ == "__main__":
    sys.exit(main())
