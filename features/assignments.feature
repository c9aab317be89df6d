Feature: Assignments to a coding agent keep to their limit
  However many calls arrive at once, no more than max_calls of them reach GitHub.

  Background:
    Given a GitHub repository in which Copilot can be assigned

  Scenario Outline: Five at once, with a limit of one
    When five issues are assigned at once with max_calls=1, <how>
    Then one assignment succeeds and four are skipped
    And GitHub was asked to assign 1 issue

    Examples:
      | how                                                     |
      | from tasks                                              |
      | from threads                                            |
      | as five tools/call lines in one write to a real process |

  Scenario Outline: Nothing is shared
    When <who> assign issues 1 and 2 at once, with max_calls=1
    Then each ledger lists its own assignment and no other
    And GitHub was asked to assign 2 issues

    Examples:
      | who                          |
      | two assigners in one request |
      | two requests on one assigner |

  Scenario: A staged assigner only previews
    When issue 7 is assigned to "copilot" by a staged assigner
    Then the assignment summary says "**Staged** `issue:7:copilot`"
    And the ledger lists nothing as assigned, and 0 errors
    And GitHub was asked to assign 0 issues

  Scenario: A pull request is not assigned as an issue
    When issue 8 is assigned to "copilot" by a live assigner
    Then the assignment summary says "Number 8 is a pull request, not an issue."
    And the ledger lists nothing as assigned, and 0 errors
    And GitHub was asked to assign 0 issues

  Scenario: GitHub answers 201 but drops the assignee
    When issue 7 is assigned to "stranger" by a live assigner
    Then the assignment summary says "did not assign stranger"
    And the ledger lists nothing as assigned, and 1 error
