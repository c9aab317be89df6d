Feature: Scheduled jobs
  A job runs for whoever scheduled it, on the document that they had open,
  whatever else the scheduler is running at that moment.

  Scenario Outline: Two scheduled jobs overlap, and each edits its own document
    Given a scheduler that runs its jobs <how>
    And Ada has scheduled the agent to sign her draft
    And Bob has scheduled the agent to sign his draft
    When both jobs come due and are in mid-run at the same moment
    Then Ada's scheduled draft reads "Ada's draft. Signed for Ada."
    And Bob's scheduled draft reads "Bob's draft. Signed for Bob."

    Examples:
      | how              |
      | on threads       |
      | on an event loop |
