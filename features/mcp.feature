Feature: MCP in both directions
  Agents use the tools of MCP servers, and MCP clients use ringfence tools.
  Either way, one caller's state never reaches another.

  Scenario: 200 owners call through one manager
    Given an MCP manager with one server, which is told who makes each call
    When 200 loops of different owners, on 4 threads, ask that MCP server who they are
    Then each loop hears its own owner's name from the MCP server
    And one MCP server process answered them all

  Scenario: Two owners sign in to one hosted server
    Given a hosted MCP server that wants OAuth, and lists other tools for each person
    When Ada and Bob each sign in to it through one MCP manager
    And their MCP tokens expire, and each makes 10 calls at once
    Then each owner has their own MCP tools
    And every MCP call carried its own owner's token
    And each owner's MCP token was refreshed once

  Scenario Outline: A client's document and limits are its own
    Given an MCP server on HTTP with documents, and a tool that may be called once
    When Ada and Bob connect to it <how>, and each creates a document
    Then each MCP client reads back its own document
    And each MCP client can call the limited tool once, and no more

    Examples:
      | how              |
      | with sessions    |
      | without sessions |

  Scenario: A client sends its calls in one write, and hangs up
    When 20 calls that each open a document are piped to "ringfence serve mcp"
    Then every piped call is answered, in order, before the server exits
    And each piped call finds the document that the one before it opened
