Feature: Documents
  An agent works on its own run's active document, and never silently loses anyone's text.

  Background:
    Given Ada keeps the document "menu" with the text "soup, bread, soup"

  Scenario: An agent edits the document that it was given
    Given Ada keeps the document "bill" with the text "bread"
    When an agent on the document "menu" replaces "bread" with "rice"
    Then Ada's document "menu" says "soup, rice, soup"
    And Ada's document "bill" says "bread"
    And version 1 of Ada's document "menu" still says "soup, bread, soup"

  Scenario Outline: An edit that does not name one place changes nothing
    When an agent on the document "menu" replaces "<find>" with "rice"
    Then the document tool answers "<answer>"
    And Ada's document "menu" says "soup, bread, soup"

    Examples:
      | find | answer              |
      | soup | more than once      |
      | fish | not in the document |

  Scenario: An agent does not overwrite a change that it has not read
    When Ada changes the document "menu" to "salad" while an agent is rewriting it
    Then the document tool answers "Nothing was changed"
    And Ada's document "menu" says "salad"

  Scenario: An agent cannot open someone else's document
    When Bob's agent asks to open Ada's document "menu"
    Then the document tool answers "There is no document"
