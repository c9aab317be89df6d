"""Workload W on each subject. A module here has:

- `IMPORT`: source that imports the framework and makes a tool of the function `add`;
- `scripted()`: an `async run(prompt, document) -> text` on the scripted model;
- `streamed(url)`: the same on the framework's own OpenAI client, joining the streamed text;
- if it can, `durable(path)`: the same as `scripted`, with each step saved to an SQLite file.
"""
