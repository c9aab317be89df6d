Feature: check_isolation finds the state that an application's requests share
  It names the holder, and passes once the state has moved into the request.

  Scenario Outline: A fault is caught, and its ringfence version passes
    When check_isolation runs the faulty version of the <app> app
    Then the check fails, and names "<holder>" and the requests involved
    When check_isolation runs the ringfence version of the <app> app
    Then the check passes

    Examples:
      | app             | holder              |
      | active document | _active_document_id |
      | prompt cache    | _prompt             |
      | run table       | Runner.runs         |
      | result list     | _results            |

  Scenario: A race that leaks nothing is caught by the error that it causes
    When check_isolation runs the faulty version of the handler map app
    Then the check fails with the app's own KeyError
    When check_isolation runs the ringfence version of the handler map app
    Then the check passes

  Scenario: A store that is shared on purpose is allowed by name
    When check_isolation runs the faulty version of the run table app, allowing "Runner.runs"
    Then the check passes
