Feature: Context tiers
  Any threads may share a tier, and an eviction callback may use the tier that called it.

  Scenario: Threads read, write and evict at once
    Given a hot tier of 5 entries that demotes into a warm one
    When 8 threads each write, read and evict 200 entries of their own
    Then each of those entries is in exactly one of the two tiers

  Scenario: An eviction callback re-enters its tier
    Given a tier whose eviction callback reads, writes and evicts in that same tier
    When an entry is evicted from that tier
    Then the callback has finished, and its changes are in the tier

  Scenario: An entry in mid-move is never missing
    Given a hot tier of 5 entries that demotes into a warm one
    When another thread looks for an entry that has left the hot tier but not reached the warm one
    Then that thread finds the entry

  Scenario: Owners share one tiered memory
    Given a tiered memory whose upper tiers hold only a few entries
    When 8 threads write and read back entries for 2 owners under the same keys
    Then each owner reads its own text under every key
