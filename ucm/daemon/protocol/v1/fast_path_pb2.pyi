from ucm.daemon.protocol.v1 import store_pb2 as _store_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Call(_message.Message):
    __slots__ = ("greet", "ping", "load", "release", "reserve", "publish", "erasures", "changes", "annotate", "notes", "hold", "diagnose", "report", "recipes", "recall", "keep", "lookup", "prefetch", "pin", "unpin", "delete", "clear", "flush", "check", "stats", "hint", "configure", "erase", "usage", "contains")
    GREET_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    ANNOTATE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSE_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    RECIPES_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    UNPIN_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    CONFIGURE_FIELD_NUMBER: _ClassVar[int]
    ERASE_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    CONTAINS_FIELD_NUMBER: _ClassVar[int]
    greet: Greeting
    ping: _store_pb2.Empty
    load: Load
    release: Release
    reserve: Reserve
    publish: _store_pb2.Empty
    erasures: Erasures
    changes: Changes
    annotate: Notes
    notes: _store_pb2.Blocks
    hold: _store_pb2.Blocks
    diagnose: Diagnosis
    report: Report
    recipes: _store_pb2.Empty
    recall: _store_pb2.Blocks
    keep: _store_pb2.PinRequest
    lookup: _store_pb2.Blocks
    prefetch: _store_pb2.Blocks
    pin: _store_pb2.PinRequest
    unpin: _store_pb2.UnpinRequest
    delete: _store_pb2.Blocks
    clear: _store_pb2.ClearRequest
    flush: Flush
    check: _store_pb2.Empty
    stats: _store_pb2.Empty
    hint: _store_pb2.HintRequest
    configure: _store_pb2.ConfigureRequest
    erase: _store_pb2.Owner
    usage: _store_pb2.Owner
    contains: _store_pb2.Blocks
    def __init__(self, greet: _Optional[_Union[Greeting, _Mapping]] = ..., ping: _Optional[_Union[_store_pb2.Empty, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., reserve: _Optional[_Union[Reserve, _Mapping]] = ..., publish: _Optional[_Union[_store_pb2.Empty, _Mapping]] = ..., erasures: _Optional[_Union[Erasures, _Mapping]] = ..., changes: _Optional[_Union[Changes, _Mapping]] = ..., annotate: _Optional[_Union[Notes, _Mapping]] = ..., notes: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., hold: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., diagnose: _Optional[_Union[Diagnosis, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., recipes: _Optional[_Union[_store_pb2.Empty, _Mapping]] = ..., recall: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., keep: _Optional[_Union[_store_pb2.PinRequest, _Mapping]] = ..., lookup: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., prefetch: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., pin: _Optional[_Union[_store_pb2.PinRequest, _Mapping]] = ..., unpin: _Optional[_Union[_store_pb2.UnpinRequest, _Mapping]] = ..., delete: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., clear: _Optional[_Union[_store_pb2.ClearRequest, _Mapping]] = ..., flush: _Optional[_Union[Flush, _Mapping]] = ..., check: _Optional[_Union[_store_pb2.Empty, _Mapping]] = ..., stats: _Optional[_Union[_store_pb2.Empty, _Mapping]] = ..., hint: _Optional[_Union[_store_pb2.HintRequest, _Mapping]] = ..., configure: _Optional[_Union[_store_pb2.ConfigureRequest, _Mapping]] = ..., erase: _Optional[_Union[_store_pb2.Owner, _Mapping]] = ..., usage: _Optional[_Union[_store_pb2.Owner, _Mapping]] = ..., contains: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("code", "error", "welcome", "lease", "room", "empty", "count", "lookup", "pin", "stats", "erasures", "changes", "notes", "diagnosis", "report", "usage")
    CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    EMPTY_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSIS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    error: str
    welcome: Welcome
    lease: Lease
    room: Room
    empty: _store_pb2.Empty
    count: _store_pb2.Count
    lookup: _store_pb2.LookupReply
    pin: _store_pb2.PinReply
    stats: _store_pb2.StatsReply
    erasures: Erasures
    changes: Changes
    notes: Notes
    diagnosis: Diagnosis
    report: Report
    usage: _store_pb2.UsageReply
    def __init__(self, code: _Optional[int] = ..., error: _Optional[str] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., room: _Optional[_Union[Room, _Mapping]] = ..., empty: _Optional[_Union[_store_pb2.Empty, _Mapping]] = ..., count: _Optional[_Union[_store_pb2.Count, _Mapping]] = ..., lookup: _Optional[_Union[_store_pb2.LookupReply, _Mapping]] = ..., pin: _Optional[_Union[_store_pb2.PinReply, _Mapping]] = ..., stats: _Optional[_Union[_store_pb2.StatsReply, _Mapping]] = ..., erasures: _Optional[_Union[Erasures, _Mapping]] = ..., changes: _Optional[_Union[Changes, _Mapping]] = ..., notes: _Optional[_Union[Notes, _Mapping]] = ..., diagnosis: _Optional[_Union[Diagnosis, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., usage: _Optional[_Union[_store_pb2.UsageReply, _Mapping]] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("token", "instance", "wants_arena", "version")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    WANTS_ARENA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    token: str
    instance: bytes
    wants_arena: bool
    version: str
    def __init__(self, token: _Optional[str] = ..., instance: _Optional[bytes] = ..., wants_arena: _Optional[bool] = ..., version: _Optional[str] = ...) -> None: ...

class Arena(_message.Message):
    __slots__ = ("size_bytes", "resizes")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIZES_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    resizes: int
    def __init__(self, size_bytes: _Optional[int] = ..., resizes: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("arena_bytes", "folders", "max_block_bytes", "has_disk", "arena_resizes", "has_remotes", "is_encrypted")
    class FoldersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ARENA_BYTES_FIELD_NUMBER: _ClassVar[int]
    FOLDERS_FIELD_NUMBER: _ClassVar[int]
    MAX_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_DISK_FIELD_NUMBER: _ClassVar[int]
    ARENA_RESIZES_FIELD_NUMBER: _ClassVar[int]
    HAS_REMOTES_FIELD_NUMBER: _ClassVar[int]
    IS_ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
    arena_bytes: int
    folders: _containers.ScalarMap[str, bytes]
    max_block_bytes: int
    has_disk: bool
    arena_resizes: int
    has_remotes: bool
    is_encrypted: bool
    def __init__(self, arena_bytes: _Optional[int] = ..., folders: _Optional[_Mapping[str, bytes]] = ..., max_block_bytes: _Optional[int] = ..., has_disk: _Optional[bool] = ..., arena_resizes: _Optional[int] = ..., has_remotes: _Optional[bool] = ..., is_encrypted: _Optional[bool] = ...) -> None: ...

class Erasure(_message.Message):
    __slots__ = ("blocks", "model", "owner")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    blocks: _store_pb2.Blocks
    model: str
    owner: int
    def __init__(self, blocks: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., model: _Optional[str] = ..., owner: _Optional[int] = ...) -> None: ...

class Diagnosis(_message.Message):
    __slots__ = ("blocks", "marks", "notes_marks", "causes")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    NOTES_MARKS_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    blocks: _store_pb2.Blocks
    marks: bytes
    notes_marks: bool
    causes: bytes
    def __init__(self, blocks: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., marks: _Optional[bytes] = ..., notes_marks: _Optional[bool] = ..., causes: _Optional[bytes] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("missed_tokens", "recipes")
    class MissedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    MISSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECIPES_FIELD_NUMBER: _ClassVar[int]
    missed_tokens: _containers.ScalarMap[int, int]
    recipes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, missed_tokens: _Optional[_Mapping[int, int]] = ..., recipes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Erasures(_message.Message):
    __slots__ = ("seen", "erasures")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    seen: int
    erasures: _containers.RepeatedCompositeFieldContainer[Erasure]
    def __init__(self, seen: _Optional[int] = ..., erasures: _Optional[_Iterable[_Union[Erasure, _Mapping]]] = ...) -> None: ...

class Changes(_message.Message):
    __slots__ = ("seen", "marks", "missed_some", "tenant")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_SOME_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    seen: int
    marks: bytes
    missed_some: bool
    tenant: str
    def __init__(self, seen: _Optional[int] = ..., marks: _Optional[bytes] = ..., missed_some: _Optional[bool] = ..., tenant: _Optional[str] = ...) -> None: ...

class Notes(_message.Message):
    __slots__ = ("blocks", "lengths", "texts")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    blocks: _store_pb2.Blocks
    lengths: bytes
    texts: bytes
    def __init__(self, blocks: _Optional[_Union[_store_pb2.Blocks, _Mapping]] = ..., lengths: _Optional[bytes] = ..., texts: _Optional[bytes] = ...) -> None: ...

class Flush(_message.Message):
    __slots__ = ("unflushed_s", "closing")
    UNFLUSHED_S_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    unflushed_s: float
    closing: bool
    def __init__(self, unflushed_s: _Optional[float] = ..., closing: _Optional[bool] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("get", "shared", "fills_rooms")
    GET_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    FILLS_ROOMS_FIELD_NUMBER: _ClassVar[int]
    get: _store_pb2.GetRequest
    shared: bool
    fills_rooms: bool
    def __init__(self, get: _Optional[_Union[_store_pb2.GetRequest, _Mapping]] = ..., shared: _Optional[bool] = ..., fills_rooms: _Optional[bool] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("streamed", "blocks", "positions", "offsets", "runs", "valid_s", "arena", "room_positions", "room_offsets")
    class Run(_message.Message):
        __slots__ = ("path", "direct", "cells_offset", "segment_blocks", "slots", "tags", "positions", "format_version")
        PATH_FIELD_NUMBER: _ClassVar[int]
        DIRECT_FIELD_NUMBER: _ClassVar[int]
        CELLS_OFFSET_FIELD_NUMBER: _ClassVar[int]
        SEGMENT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        SLOTS_FIELD_NUMBER: _ClassVar[int]
        TAGS_FIELD_NUMBER: _ClassVar[int]
        POSITIONS_FIELD_NUMBER: _ClassVar[int]
        FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
        path: str
        direct: bool
        cells_offset: int
        segment_blocks: int
        slots: bytes
        tags: bytes
        positions: bytes
        format_version: int
        def __init__(self, path: _Optional[str] = ..., direct: _Optional[bool] = ..., cells_offset: _Optional[int] = ..., segment_blocks: _Optional[int] = ..., slots: _Optional[bytes] = ..., tags: _Optional[bytes] = ..., positions: _Optional[bytes] = ..., format_version: _Optional[int] = ...) -> None: ...
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    VALID_S_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    ROOM_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    ROOM_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    streamed: bool
    blocks: int
    positions: bytes
    offsets: bytes
    runs: _containers.RepeatedCompositeFieldContainer[Lease.Run]
    valid_s: float
    arena: Arena
    room_positions: bytes
    room_offsets: bytes
    def __init__(self, streamed: _Optional[bool] = ..., blocks: _Optional[int] = ..., positions: _Optional[bytes] = ..., offsets: _Optional[bytes] = ..., runs: _Optional[_Iterable[_Union[Lease.Run, _Mapping]]] = ..., valid_s: _Optional[float] = ..., arena: _Optional[_Union[Arena, _Mapping]] = ..., room_positions: _Optional[bytes] = ..., room_offsets: _Optional[bytes] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("first_layer", "layer_count", "positions", "ready_layers", "intact_blocks")
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    READY_LAYERS_FIELD_NUMBER: _ClassVar[int]
    INTACT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    first_layer: int
    layer_count: int
    positions: bytes
    ready_layers: int
    intact_blocks: int
    def __init__(self, first_layer: _Optional[int] = ..., layer_count: _Optional[int] = ..., positions: _Optional[bytes] = ..., ready_layers: _Optional[int] = ..., intact_blocks: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("intact_blocks", "damaged")
    INTACT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    intact_blocks: int
    damaged: bytes
    def __init__(self, intact_blocks: _Optional[int] = ..., damaged: _Optional[bytes] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("put", "shared", "ahead_blocks")
    PUT_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    AHEAD_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    put: _store_pb2.PutRequest
    shared: bool
    ahead_blocks: int
    def __init__(self, put: _Optional[_Union[_store_pb2.PutRequest, _Mapping]] = ..., shared: _Optional[bool] = ..., ahead_blocks: _Optional[int] = ...) -> None: ...

class Room(_message.Message):
    __slots__ = ("positions", "offsets", "full", "arena")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    positions: bytes
    offsets: bytes
    full: bool
    arena: Arena
    def __init__(self, positions: _Optional[bytes] = ..., offsets: _Optional[bytes] = ..., full: _Optional[bool] = ..., arena: _Optional[_Union[Arena, _Mapping]] = ...) -> None: ...
