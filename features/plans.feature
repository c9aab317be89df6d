Feature: Plans
  A plan carries out a goal on a draft. The document changes only when its owner applies the plan.

  Background:
    Given Ada keeps the document "note" with the text "teh cat"
    And an agent has drafted a plan for "note" that replaces "teh" with "the"

  Scenario: The owner reviews a plan after a restart, and applies it
    When the plan's worker restarts
    Then the plan's diff removes "teh cat" and adds "the cat"
    And Ada's document "note" says "teh cat"
    When Ada applies the drafted plan twice
    Then Ada's document "note" says "the cat"
    And Ada's document "note" is at version 2

  Scenario: A cancelled plan leaves no trace
    When Ada cancels the drafted plan
    Then Ada's document "note" says "teh cat"
    And Ada's document "note" is at version 1

  Scenario: A plan never overwrites a later change
    When Ada changes the document "note" to "teh dog" by hand
    Then applying the drafted plan is a conflict
    And Ada's document "note" says "teh dog"
    And the plan's diff removes "teh cat" and adds "the cat"
