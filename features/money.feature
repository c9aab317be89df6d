Feature: Each owner's money is fenced, across workers

  Scenario: A quota that is spent on one worker is spent on all
    Given two workers that allow each owner 2 dollars a day
    When "ada" asks each worker a question that costs 1 dollar
    Then both workers refuse "ada" with the problem "quota"
    And both workers still answer "bo"
