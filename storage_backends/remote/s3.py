"""S3, or a server that speaks it. Credentials come from where boto3 looks; the bucket's lifecycle is the budget."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import boto3
import botocore.config
import botocore.exceptions

from ucm.base import checks
from ucm.base.workers import Workers

_REQUESTS_IN_FLIGHT = 16
_OPTIONS = {"endpoint": "endpoint_url", "region": "region_name"}


class S3Remote:
    names_per_lookup = _REQUESTS_IN_FLIGHT

    def __init__(self, url: str, timeout_s: float, ttl_s: float) -> None:
        parts = urlsplit(url)
        if not parts.netloc or "@" in parts.netloc:
            raise ValueError("it must be s3://BUCKET/PREFIX, with credentials in the usual AWS variables or files")
        options = {_OPTIONS[checks.one_of("option", name, _OPTIONS)]: value for name, value in parse_qsl(parts.query)}
        config = botocore.config.Config(
            connect_timeout=timeout_s,
            read_timeout=timeout_s,
            retries={"total_max_attempts": 2, "mode": "standard"},
            max_pool_connections=3 * _REQUESTS_IN_FLIGHT,
            request_checksum_calculation="when_required",  # cells carry their own
            response_checksum_validation="when_required",
        )
        self._client = boto3.session.Session().client("s3", config=config, **options)
        self._bucket = parts.netloc
        self._prefix = f"{parts.path.strip('/')}/".lstrip("/")
        self._workers = Workers("s3", _REQUESTS_IN_FLIGHT)
        self._askers = Workers("s3-lookup", _REQUESTS_IN_FLIGHT)  # a lookup must not queue behind transfers

    def ping(self) -> None:
        self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def contains(self, names: Sequence[str]) -> list[bool]:
        heads = [self._askers.submit(self._call, "head_object", name) for name in names]
        return [head.result() is not None for head in heads]

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return self._each(lambda name: (found := self._call("get_object", name)) and found["Body"].read(), names)

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        self._each(lambda name, value: self._call("put_object", name, Body=bytes(value)), names, values)

    def delete(self, names: Sequence[str]) -> None:
        self._each(lambda name: self._call("delete_object", name), names)

    def clear(self, prefix: str) -> int:
        deleted, pages = 0, self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
            names = [each["Key"].removeprefix(self._prefix) for each in page.get("Contents", [])]
            self.delete(names)
            deleted += len(names)
        return deleted

    def close(self) -> None:
        self._workers.stop(0)
        self._askers.stop(0)
        self._client.close()

    def _call(self, operation: str, name: str, **arguments: Any) -> Any:
        try:
            return getattr(self._client, operation)(Bucket=self._bucket, Key=self._prefix + name, **arguments)
        except botocore.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                return None
            raise

    def _each(self, request: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        futures = [self._workers.submit(request, *arguments) for arguments in zip(*columns, strict=True)]
        return [future.result() for future in futures]


connect = S3Remote
