"""S3, or a server that speaks it. Credentials come from where boto3 looks; the bucket's lifecycle is the budget."""

import fnmatch
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
import botocore.config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB
from ucm.base.workers import Workers
from ucm.storage_backends.remote import ANY_FOLDER, Limits, Pace, Places, Remote

_REQUESTS_IN_FLIGHT = 16
_OPTIONS = {"endpoint": "endpoint_url", "region": "region_name"}
_PERMISSIONS = {
    "list_objects_v2": "s3:ListBucket",
    "head_object": "s3:GetObject",
    "get_object": "s3:GetObject",
    "put_object": "s3:PutObject",
    "delete_object": "s3:DeleteObject",
}
_RENEW_EVERY_S = 0.25
_RANGE_IS_PAST_THE_END = 416


class _Bucket:
    """boto3 renews a role's keys, but reads those of a file or a variable once. So a refusal reads them again."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._name = name
        self._options = options
        self._lock = threading.Lock()
        self._renew_at = 0.0
        session = boto3.session.Session()
        self._keys = session.get_credentials()
        self._client = session.client("s3", **options)

    def request(self, operation: str, may_retry: bool = True, **arguments: Any) -> Any:
        client = self._client
        try:
            return getattr(client, operation)(Bucket=self._name, **arguments)
        except (ClientError, NoCredentialsError) as error:
            if may_retry and _may_be_the_keys(error):
                self._renew_keys()
                if self._client is not client:
                    return self.request(operation, may_retry=False, **arguments)
            if isinstance(error, ClientError) and error.response["Error"]["Code"] in ("403", "AccessDenied"):
                raise PermissionError(f"the credentials need the permission {_PERMISSIONS[operation]}") from error
            raise

    def close(self) -> None:
        self._client.close()

    def _renew_keys(self) -> None:
        with self._lock:
            if isinstance(self._keys, RefreshableCredentials) or time.monotonic() < self._renew_at:
                return
            session = boto3.session.Session()
            keys = session.get_credentials()
            if keys and not (self._keys and keys.get_frozen_credentials() == self._keys.get_frozen_credentials()):
                self._keys, self._client = keys, session.client("s3", **self._options)
            self._renew_at = time.monotonic() + _RENEW_EVERY_S


class S3Remote(Remote):
    names_per_lookup = _REQUESTS_IN_FLIGHT
    pace = Pace(4 * MIB, 4 * MIB, 8)  # a request takes milliseconds of boto3's time, and is paid for

    def __init__(self, url: str, limits: Limits) -> None:
        parts = urlsplit(url)
        if not re.fullmatch(r"[\w.-]+", parts.netloc) or "@" in unquote(parts.query + parts.fragment):
            raise InvalidArgumentError(
                "it must be s3://BUCKET/PREFIX, with credentials in the usual AWS variables or files"
            )
        options: dict[str, Any] = {}
        for name, value in parse_qsl(parts.query):
            options[_OPTIONS[checks.one_of("option", name, _OPTIONS)]] = value
        options["config"] = botocore.config.Config(
            connect_timeout=limits.timeout_s,
            read_timeout=limits.timeout_s,
            retries={"total_max_attempts": 2, "mode": "standard"},
            max_pool_connections=3 * _REQUESTS_IN_FLIGHT,
            request_checksum_calculation="when_required",  # cells carry their own
            response_checksum_validation="when_required",
        )
        try:
            self._bucket = _Bucket(parts.netloc, options)
        except BotoCoreError as error:  # such as a profile that does not exist
            raise InvalidArgumentError(str(error)) from error
        self._prefix = f"{parts.path.strip('/')}/".lstrip("/")
        self._workers = Workers("s3", _REQUESTS_IN_FLIGHT)
        self._askers = Workers("s3-lookup", _REQUESTS_IN_FLIGHT)  # a lookup must not queue behind transfers

    def ping(self) -> None:
        self._list("", MaxKeys=1)

    def contains(self, names: Sequence[str]) -> list[bool]:
        heads = [self._askers.submit(self._find, "head_object", name) for name in names]
        return [head.result() is not None for head in heads]

    def read(self, names: Sequence[str], start: int, places: Places) -> list[int | None]:
        return self._each(lambda name, place: self._read(name, start, place), names, places.views())

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        self._each(lambda name, value: self._call("put_object", name, Body=bytes(value)), names, values)

    def delete(self, names: Sequence[str]) -> None:
        self._each(lambda name: self._call("delete_object", name), names)

    def pages_of_names(self, prefix: str) -> Iterator[list[str]]:
        place = dict[str, str]()
        while True:
            page = self._list(prefix.partition(ANY_FOLDER)[0], **place)
            listed = [each["Key"].removeprefix(self._prefix) for each in page.get("Contents", [])]
            if names := fnmatch.filter(listed, f"{prefix}*"):
                yield names
            if not page.get("IsTruncated"):
                return
            place = {"ContinuationToken": page["NextContinuationToken"]}

    def close(self) -> None:
        self._workers.stop(0)
        self._askers.stop(0)
        self._bucket.close()

    def _list(self, prefix: str, **arguments: Any) -> Any:
        return self._bucket.request("list_objects_v2", Prefix=self._prefix + prefix, **arguments)

    def _read(self, name: str, start: int, place: memoryview) -> int | None:
        try:
            found = self._find("get_object", name, Range=f"bytes={start}-{start + len(place) - 1}")
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == _RANGE_IS_PAST_THE_END:
                return 0
            raise
        if found is None:
            return None
        data = found["Body"].read()
        if "ContentRange" not in found:  # HTTP lets a server send the whole
            data = data[start : start + len(place)]
        place[: len(data)] = data
        return len(data)

    def _find(self, operation: str, name: str, **arguments: Any) -> Any:
        try:
            return self._call(operation, name, **arguments)
        except PermissionError:
            # S3 also answers so for a missing key, unless the caller may list the whole bucket.
            if self._list(name, MaxKeys=1).get("Contents"):
                raise
            return None

    def _call(self, operation: str, name: str, **arguments: Any) -> Any:
        try:
            return self._bucket.request(operation, Key=self._prefix + name, **arguments)
        except ClientError as error:
            if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                return None
            raise

    def _each(self, request: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        futures = [self._workers.submit(request, *arguments) for arguments in zip(*columns, strict=True)]
        wait(futures)  # so that none is left running after a failure
        return [future.result() for future in futures]


def _may_be_the_keys(error: Exception) -> bool:
    if isinstance(error, ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 401, 403)  # 400 for an expired token
    return True


connect = S3Remote
