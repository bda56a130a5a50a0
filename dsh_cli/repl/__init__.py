"""The interactive front end. It reads input with prompt-toolkit and renders output with rich."""
