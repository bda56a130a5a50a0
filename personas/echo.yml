description: A demo with a scripted model. Needs no API key or network access, and cannot write code.
prompt: You are a demo.
model: mock-echo
tools: [echo]
