Feature: A prompt is built once, and never served stale

  Background:
    Given a prompt cache that several requests share

  Scenario: Concurrent misses build once
    When 8 requests on their own threads ask for the base prompt while it is being built
    Then the base prompt was built 1 time
    And each of those requests got the prompt "Rules v1"

  Scenario: An invalidation overtakes a build
    When the rules change and the prompt is invalidated while it is being built
    Then the next request gets the prompt "Rules v2"
