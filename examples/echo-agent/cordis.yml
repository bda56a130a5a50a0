# A complete agent that needs no API key. In this directory, run: dsh chat --trust
# To try hot reloading, edit shout.py while dsh is running, and type `echo hello` again.
- name: '@cordisjs/plugin-hmr'
- name: ./parrot.py
- name: ./shout.py
- name: '@deepseek-ai/dsh-bash-local'
- name: '@deepseek-ai/dsh-stdio-demo'
  config:
    model: mock-echo
    persona: Repeat the user's message.
    welcome: Type `echo hello` to see a tool call.
