description: A coding agent with only the shell and file tools, and a one-line system prompt.
prompt: You are a coding agent working in {{cwd}}.
tools: [bash, read, write, edit]
