"""Read a Redis queue in place, and take items off it only once they are stored.

Kombu's consumer will not do. It pops an item and then notes it in the `unacked` keys, so a kill
loses the item or hides it for an hour. It also puts back whatever has been in those keys for its
own `visibility_timeout`, which runs the application's ETA tasks again.
"""

from typing import Any, NamedTuple

# Kombu pushes on the left, so the oldest item is the last. An item is known by its size and start.
_COMMON = """
local longest = tonumber(ARGV[1])
local function mark(item) return #item .. redis.sha1hex(item:sub(1, longest)) end
"""
_OLDEST = """
local most, found, bytes = tonumber(ARGV[2]), {}, 0
for _, list in ipairs(KEYS) do
  for place = 1, most - #found do
    local item = bytes < longest and redis.call('LINDEX', list, -place)
    if not item then break end
    found[#found + 1] = {mark(item), #item, item:sub(1, longest)}
    bytes = bytes + #item
  end
end
return found
"""
_REMOVE = """
local stored = {}
for place = 2, #ARGV do stored[ARGV[place]] = true end
for _, list in ipairs(KEYS) do
  for _ = 2, #ARGV do
    local item = redis.call('LINDEX', list, -1)
    if not (item and stored[mark(item)]) then break end
    redis.call('RPOP', list)
  end
end
"""


class Item(NamedTuple):
    mark: bytes
    size: int
    start: bytes


class RedisList:
    """Two monitors may read the same items. Each removes only those that it has itself read."""

    def __init__(self, channel: Any, queue: str, longest: int) -> None:
        """`longest` bounds how much of an item is read, and about how much of all together."""
        self._channel, self._longest = channel, longest
        name = channel.global_keyprefix + queue
        self._keys = [f"{name}{channel.sep}{n}" if n else name for n in channel.priority_steps]

    def oldest(self, most: int) -> list[Item]:
        return [Item(*found) for found in self._run(_OLDEST, most)]

    def remove(self, items: list[Item]) -> None:
        self._run(_REMOVE, *(item.mark for item in items))

    def _run(self, script: str, *arguments: object) -> Any:
        with self._channel.conn_or_acquire() as client:
            keys = len(self._keys), *self._keys
            return client.eval(_COMMON + script, *keys, self._longest, *arguments)
