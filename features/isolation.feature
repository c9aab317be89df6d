Feature: Loops that run at once keep their own state
  One agent serves every user, and no user's loop sees another's.

  Scenario: Two loops at once keep their own document and model
    Given one agent that waits in mid-run until both loops have started
    When Ada runs it on "plan.md" with "large" while Bo runs it on "notes.md" with "small"
    Then the loop of "Ada" answers "large read plan.md"
    And the loop of "Bo" answers "small read notes.md"

  Scenario: Five concurrent calls with a limit of one run one
    Given a tool that sends a message and may be called once in a request
    When the model calls that tool 5 times in one turn
    Then 1 message has been sent
    And the model hears that 4 calls were skipped because of the limit
