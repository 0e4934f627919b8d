"""A job: a signed request to run a program on stored values, which needs no connected client."""

from __future__ import annotations

import re
import time

from moose_runtime.errors import RefusedError
from moose_runtime.protos.jobs_pb2 import Job
from moose_runtime.transport.certificates import Credentials
from moose_runtime.transport.signing import verify

FORMAT_VERSION = 1
MOST_BYTES = 64 << 20
MOST_SECONDS = 30 * 24 * 3600

ID = re.compile(r"[0-9a-f]{32}")
ENDED = ("done", "failed", "refused", "expired")


def open_job(
    data: bytes, credentials: Credentials, cluster: str, lane: int, may_be_expired: bool = False
) -> tuple[str, Job]:
    """Who signed it, and the job; provided that it is for this worker."""
    identity, job = verify(data, Job, credentials)
    if job.format_version != FORMAT_VERSION:
        raise RefusedError(f"The job has format version {job.format_version}, and this release reads {FORMAT_VERSION}.")
    if (job.cluster, job.lane) != (cluster, lane) or credentials.name not in job.hosts or not ID.fullmatch(job.id):
        raise RefusedError("The job is for another cluster, lane or host.")
    if job.expires > time.time() + 2 * MOST_SECONDS or (job.expires < time.time() and not may_be_expired):
        raise RefusedError("The job has expired, or would last too long.")
    return identity, job
