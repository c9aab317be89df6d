Feature: The A2A facade
  Other agents call methods through one facade, from any threads, and may repeat a call safely.

  Scenario: Dispatching while services are being registered
    Given a facade with a service that answers "ping"
    When 4 threads dispatch "ping" while 4 threads register it again, and new services
    Then no dispatch found its method missing

  Scenario: A slow handler holds up neither a registration nor another dispatch
    Given a facade with a service that answers "ping"
    When a handler registers a service, and waits for another thread to dispatch to it
    Then no dispatch found its method missing

  Scenario Outline: Executing a plan again changes nothing
    Given a plan behind the facade whose status is "<status>"
    When a caller dispatches execute for that plan
    Then the facade answers with just the plan's id and the status "<status>"
    And the plan behind the facade is unchanged, and its agent has not run again

    Examples:
      | status    |
      | execute   |
      | apply     |
      | applied   |
      | cancelled |
      | error     |
      | failed    |
