Feature: Durable runs
  A run stores each step before it takes it, so any worker can carry it on.

  Scenario: A refund is paid once, though its worker is killed just after paying
    Given Ada has asked the support agent to refund order 7
    When a worker pays the refund, and is killed before it can say so
    And Ada's browser sends the same request again
    And another worker takes over
    Then the agent is told that the refund's outcome is unknown
    And order 7 was refunded once, for Ada

  Scenario: The approval comes after a restart
    Given refunds need a person's approval
    And Ada has asked the support agent to refund order 7
    When a worker gets as far as the approval, and is killed
    Then the run waits for the refund of order 7, which is not paid
    And Bo cannot approve it
    When Ada approves it with the ringfence command
    And another worker takes over
    Then the agent is told that the refund is paid
    And order 7 was refunded once, for Ada
