"""Entries in Redis that may be lost. They keep within a bound, and well clear of `maxmemory`."""

import math
from collections.abc import Mapping
from typing import Any

ENTRY_OVERHEAD_BYTES = 512
# Shares of `maxmemory`. Redis copies what it is sent and asked for, so these must fit in what stays free.
MOST_CACHED, MOST_USED = 1 / 8, 3 / 4

# The index is a sorted set of "SIZE KEY", scored by expiry. Its member "" scores minus the sum of the sizes.
_STORE = """
local index, budget, excess, ttl = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('time')
local now = time[1] + time[2] / 1e6
local held = -(redis.call('zscore', index, '') or 0)
if excess > 0 then budget = math.min(budget, held - excess) end
for i = 2, #KEYS do
  local size, entry = ARGV[2 * i], ARGV[2 * i + 1]
  redis.call('set', KEYS[i], entry, 'ex', ttl)
  held = held + size * redis.call('zadd', index, now + ttl + 1, size .. ' ' .. KEYS[i])
end
while true do
  local oldest = redis.call('zrangebyscore', index, 1, held > budget and '+inf' or now, 'limit', 0, 1)[1]
  if not oldest then break end
  local size, key = oldest:match('(%d+) (.+)')
  redis.call('del', key)
  redis.call('zrem', index, oldest)
  held = held - size
end
if held <= 0 then return redis.call('del', index) end
redis.call('zadd', index, -held, '')
redis.call('expireat', index, math.floor(redis.call('zrange', index, -1, -1, 'withscores')[2]))
"""


def store_bounded(
    redis: Any, index: str, writes: Mapping[str, bytes], ttl: int, max_bytes: int, memory: Mapping[str, Any]
) -> int:
    """Deletes the oldest under `index` to make room, and counts what it stored. `memory` is from INFO."""
    most = memory.get("maxmemory") or math.inf
    budget, free = min(max_bytes, most * MOST_CACHED), most * MOST_USED - memory["used_memory"]
    room, keys, entries = min(budget, free), [index], []
    for key, entry in writes.items():
        # Redis's allocator rounds a size up, by at most a quarter.
        if (size := len(entry) * 5 // 4 + ENTRY_OVERHEAD_BYTES) <= room:
            room -= size
            keys.append(key)
            entries += [size, entry]
    if entries or free < 0:
        redis.eval(_STORE, len(keys), *keys, budget, max(0, -free), ttl, *entries)
    return len(keys) - 1
