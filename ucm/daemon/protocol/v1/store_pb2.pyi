from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Count(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class Family(_message.Message):
    __slots__ = ("namespace", "layers", "page_bytes", "model", "block_tokens", "unchained")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNCHAINED_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    layers: int
    page_bytes: int
    model: str
    block_tokens: int
    unchained: bool
    def __init__(self, namespace: _Optional[bytes] = ..., layers: _Optional[int] = ..., page_bytes: _Optional[int] = ..., model: _Optional[str] = ..., block_tokens: _Optional[int] = ..., unchained: _Optional[bool] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("family", "keys", "owner")
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    family: Family
    keys: bytes
    owner: int
    def __init__(self, family: _Optional[_Union[Family, _Mapping]] = ..., keys: _Optional[bytes] = ..., owner: _Optional[int] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("blocks", "stored", "tiers")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    stored: bytes
    tiers: bytes
    def __init__(self, blocks: _Optional[int] = ..., stored: _Optional[bytes] = ..., tiers: _Optional[bytes] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("blocks", "parent", "data", "crc32c")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CRC32C_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    parent: bytes
    data: bytes
    crc32c: int
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., parent: _Optional[bytes] = ..., data: _Optional[bytes] = ..., crc32c: _Optional[int] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("blocks", "first_layer", "layer_count")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    first_layer: int
    layer_count: int
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., first_layer: _Optional[int] = ..., layer_count: _Optional[int] = ...) -> None: ...

class GetReply(_message.Message):
    __slots__ = ("first_layer", "layer_count", "positions", "data", "crc32c", "ready_layers", "intact_blocks")
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CRC32C_FIELD_NUMBER: _ClassVar[int]
    READY_LAYERS_FIELD_NUMBER: _ClassVar[int]
    INTACT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    first_layer: int
    layer_count: int
    positions: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    crc32c: int
    ready_layers: int
    intact_blocks: int
    def __init__(self, first_layer: _Optional[int] = ..., layer_count: _Optional[int] = ..., positions: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., crc32c: _Optional[int] = ..., ready_layers: _Optional[int] = ..., intact_blocks: _Optional[int] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("blocks", "ttl_s")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    ttl_s: float
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., ttl_s: _Optional[float] = ...) -> None: ...

class PinReply(_message.Message):
    __slots__ = ("blocks", "pin")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    pin: bytes
    def __init__(self, blocks: _Optional[int] = ..., pin: _Optional[bytes] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("pin",)
    PIN_FIELD_NUMBER: _ClassVar[int]
    pin: bytes
    def __init__(self, pin: _Optional[bytes] = ...) -> None: ...

class HintRequest(_message.Message):
    __slots__ = ("blocks", "ttl_s", "ended")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    ttl_s: float
    ended: bool
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., ttl_s: _Optional[float] = ..., ended: _Optional[bool] = ...) -> None: ...

class ConfigureRequest(_message.Message):
    __slots__ = ("settings",)
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    settings: _containers.ScalarMap[str, str]
    def __init__(self, settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("model", "tenant", "every_tenant")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    EVERY_TENANT_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    every_tenant: bool
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., every_tenant: _Optional[bool] = ...) -> None: ...

class Owner(_message.Message):
    __slots__ = ("owner", "model", "tenant")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    owner: int
    model: str
    tenant: str
    def __init__(self, owner: _Optional[int] = ..., model: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class UsageReply(_message.Message):
    __slots__ = ("blocks", "bytes_by_model", "bytes_by_tier", "ownerless_bytes")
    class BytesByModelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class BytesByTierEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_BY_MODEL_FIELD_NUMBER: _ClassVar[int]
    BYTES_BY_TIER_FIELD_NUMBER: _ClassVar[int]
    OWNERLESS_BYTES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes_by_model: _containers.ScalarMap[str, int]
    bytes_by_tier: _containers.ScalarMap[str, int]
    ownerless_bytes: int
    def __init__(self, blocks: _Optional[int] = ..., bytes_by_model: _Optional[_Mapping[str, int]] = ..., bytes_by_tier: _Optional[_Mapping[str, int]] = ..., ownerless_bytes: _Optional[int] = ...) -> None: ...

class StatsReply(_message.Message):
    __slots__ = ("tiers", "blocks", "bytes_by_model", "pinned_blocks", "unreachable_bytes", "index_bytes", "io_paths", "counters", "queued", "fragmented_bytes", "policies")
    class Tier(_message.Message):
        __slots__ = ("blocks", "used_bytes", "capacity_bytes")
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
        blocks: int
        used_bytes: int
        capacity_bytes: int
        def __init__(self, blocks: _Optional[int] = ..., used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ...) -> None: ...
    class Policy(_message.Message):
        __slots__ = ("policy", "requested_blocks", "hit_blocks", "ranking", "switches", "shadow_hit_ratios")
        class ShadowHitRatiosEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: float
            def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
        POLICY_FIELD_NUMBER: _ClassVar[int]
        REQUESTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        HIT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        RANKING_FIELD_NUMBER: _ClassVar[int]
        SWITCHES_FIELD_NUMBER: _ClassVar[int]
        SHADOW_HIT_RATIOS_FIELD_NUMBER: _ClassVar[int]
        policy: str
        requested_blocks: int
        hit_blocks: int
        ranking: str
        switches: int
        shadow_hit_ratios: _containers.ScalarMap[str, float]
        def __init__(self, policy: _Optional[str] = ..., requested_blocks: _Optional[int] = ..., hit_blocks: _Optional[int] = ..., ranking: _Optional[str] = ..., switches: _Optional[int] = ..., shadow_hit_ratios: _Optional[_Mapping[str, float]] = ...) -> None: ...
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StatsReply.Tier
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StatsReply.Tier, _Mapping]] = ...) -> None: ...
    class BytesByModelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class IoPathsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class QueuedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class FragmentedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class PoliciesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StatsReply.Policy
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StatsReply.Policy, _Mapping]] = ...) -> None: ...
    TIERS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_BY_MODEL_FIELD_NUMBER: _ClassVar[int]
    PINNED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_FIELD_NUMBER: _ClassVar[int]
    IO_PATHS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    tiers: _containers.MessageMap[str, StatsReply.Tier]
    blocks: int
    bytes_by_model: _containers.ScalarMap[str, int]
    pinned_blocks: int
    unreachable_bytes: int
    index_bytes: int
    io_paths: _containers.ScalarMap[str, str]
    counters: _containers.ScalarMap[str, int]
    queued: _containers.ScalarMap[str, int]
    fragmented_bytes: _containers.ScalarMap[str, int]
    policies: _containers.MessageMap[str, StatsReply.Policy]
    def __init__(self, tiers: _Optional[_Mapping[str, StatsReply.Tier]] = ..., blocks: _Optional[int] = ..., bytes_by_model: _Optional[_Mapping[str, int]] = ..., pinned_blocks: _Optional[int] = ..., unreachable_bytes: _Optional[int] = ..., index_bytes: _Optional[int] = ..., io_paths: _Optional[_Mapping[str, str]] = ..., counters: _Optional[_Mapping[str, int]] = ..., queued: _Optional[_Mapping[str, int]] = ..., fragmented_bytes: _Optional[_Mapping[str, int]] = ..., policies: _Optional[_Mapping[str, StatsReply.Policy]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("kind", "blocks")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Event.Kind]
        STORED: _ClassVar[Event.Kind]
        EVICTED: _ClassVar[Event.Kind]
    KIND_UNSPECIFIED: Event.Kind
    STORED: Event.Kind
    EVICTED: Event.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    kind: Event.Kind
    blocks: Blocks
    def __init__(self, kind: _Optional[_Union[Event.Kind, str]] = ..., blocks: _Optional[_Union[Blocks, _Mapping]] = ...) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("local_socket", "bulk_port", "instance", "version")
    LOCAL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    local_socket: str
    bulk_port: int
    instance: bytes
    version: str
    def __init__(self, local_socket: _Optional[str] = ..., bulk_port: _Optional[int] = ..., instance: _Optional[bytes] = ..., version: _Optional[str] = ...) -> None: ...
