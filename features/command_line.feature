Feature: Editing real files from the command line
  `ringfence run` gives each file a loop of its own, and runs them all at once.

  Scenario: Each file gets its own edit
    Given 30 notes on disk, each with its own number
    And a model server that waits for every loop, then signs the number that it was shown
    When I run ringfence on the folder with --write
    Then each note on disk is signed with its own number
    And ringfence exits with 0

  Scenario: Nothing changes unless I ask
    Given a note with a spelling mistake, saved as utf-8 with LF line ends
    When I run ringfence on the folder
    Then ringfence shows the correction as a diff, with the tokens that it took
    And the note on disk is as it was

  Scenario Outline: A file keeps its form
    Given a note with a spelling mistake, saved as <encoding> with <ends> line ends
    When I run ringfence on the folder with --write
    Then only the mistake's bytes have changed on disk

    Examples:
      | encoding  | ends |
      | utf-8-sig | CRLF |
      | utf-16    | CRLF |
      | cp1252    | CR   |

  Scenario Outline: What was shown is written, and can be taken back
    Given a note with a spelling mistake, saved as <encoding> with <ends> line ends
    When I run ringfence on the folder
    And I type `ringfence apply`
    Then only the mistake's bytes have changed on disk
    And the model was asked about 0 files
    When I type `ringfence undo`
    Then the note on disk is as it was
    And ringfence exits with 0

    Examples:
      | encoding  | ends |
      | utf-8     | LF   |
      | utf-8     | CRLF |
      | utf-8     | CR   |
      | utf-8-sig | LF   |
      | utf-8-sig | CRLF |
      | utf-8-sig | CR   |
      | utf-16    | LF   |
      | utf-16    | CRLF |
      | utf-16    | CR   |
      | utf-16-be | LF   |
      | utf-16-be | CRLF |
      | utf-16-be | CR   |
      | utf-32    | LF   |
      | utf-32    | CRLF |
      | utf-32    | CR   |
      | cp1252    | LF   |
      | cp1252    | CRLF |
      | cp1252    | CR   |

  Scenario: A killed run is finished without paying twice
    Given 6 notes on disk, each with its own number
    And a run with --write that was killed when 2 of them were saved
    When I type `ringfence resume`
    Then each note on disk is signed with its own number
    And the model was asked about 4 files
    And ringfence exits with 0

  Scenario: Undo leaves my later work alone
    Given a note with a spelling mistake, saved as utf-8 with LF line ends
    When I run ringfence on the folder with --write
    And I save other words in the note
    And I type `ringfence undo`
    Then ringfence says "note.md  failed"
    And the note on disk is as it was
    And ringfence exits with 1

  Scenario: My own change is not overwritten
    Given a note with a spelling mistake, saved as utf-8 with LF line ends
    And I save the note again while the model is working
    When I run ringfence on the folder with --write
    Then ringfence says "changed on disk during the run"
    And the note on disk is as it was
    And ringfence exits with 1

  Scenario: One bad file does not stop the others
    Given a note with a spelling mistake, saved as utf-8 with LF line ends
    When I run ringfence on a missing file, a picture, a huge file and the note
    Then ringfence says "no such file"
    And ringfence says "binary file"
    And ringfence says "over the limit of 16 MiB"
    And only the mistake's bytes have changed on disk
    And ringfence exits with 1

  Scenario: The demo shows what a shared variable does
    When I run the ringfence demo
    Then ringfence says "The model is scripted"
    And ringfence says "199 of 200 edits went to the wrong document"
    And ringfence says " 0 of 200 edits went to the wrong document"
    And ringfence exits with 0
