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

  Scenario: A nightly job serves five tenants, though some items fail and one key is dead
    Given 5 tenants with 100 items each, and a model and a key of their own
    And every 10th item is damaged
    And the key of the last tenant has been revoked
    When the nightly job runs for all the tenants at once
    Then each other tenant has 90 items done and 10 failed
    And the last tenant has none done, and is told that its key was refused
    And every call to a model carried the key and the model of its item's tenant
    And the items' usage adds up to each tenant's, and to what the provider served
